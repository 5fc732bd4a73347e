"""Thin layers that hold one rank's share. DeepSpeed's own change between its releases."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardprep.base.errors import ShardprepError
from shardprep.encodings.encoding import Writable
from shardprep.encodings.plain import PLAIN
from shardprep.families.blueprint import Weight
from shardprep.geometry.axes import shape_of
from shardprep.runtime.lockstep.forward import wrap_method
from shardprep.runtime.ranks.world import Group


class _NoBackward(torch.autograd.Function):
    """Autograd knows nothing of the other ranks, and would give this one's part of a gradient."""

    @staticmethod
    def forward(context: Any, result: Tensor, share: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise ShardprepError(
            "Shards for several ranks are for inference, and can't run a backward pass. For "
            "gradients, load the result of `shardprep merge SHARDS --output DIR`."
        )


def _from_all_ranks(result: Tensor, share: Tensor) -> Tensor:
    if share.requires_grad:
        result = _NoBackward.apply(result, share)  # type: ignore[no-untyped-call]
    return result


def summed(partial: Tensor, group: Group) -> Tensor:
    if group.size == 1:
        return partial
    total = partial.detach().contiguous()
    group.collectives.sum_in_place(total)
    return _from_all_ranks(total, partial)


class ShardLinear(nn.Module):
    """Not an `nn.Linear`, which DeepSpeed would cut again if it is the output head."""

    bias: Tensor | None

    def __init__(
        self, original: Any, weight: Weight, encoding: Writable, sum_over: Group | None
    ) -> None:
        super().__init__()
        self._members = encoding.member_axes(weight.axes)
        for suffix, axes in self._members.items():
            member = nn.Parameter(original.weight.new_empty(shape_of(axes)))
            self.register_parameter(f"weight{suffix}", member)
        self.register_parameter("bias", original.bias)
        self._encoding, self._transposed, self._sum_over = encoding, weight.output_axis, sum_over

    def forward(self, inputs: Tensor) -> Tensor:
        members = {suffix: getattr(self, f"weight{suffix}") for suffix in self._members}
        weight, bias = self._encoding.values(members), None if self._sum_over else self.bias
        weight = weight.T if self._transposed else weight
        outputs = functional.linear(inputs.to(weight.dtype), weight, bias)
        if self._sum_over:
            outputs = summed(outputs, self._sum_over)
            if self.bias is not None:
                outputs += self.bias
        return outputs


class VocabularyHead(ShardLinear):
    """Computes this rank's tokens' logits, and gathers the rest."""

    def __init__(self, original: Any, weight: Weight, counts: list[int], group: Group) -> None:
        super().__init__(original, weight, PLAIN, sum_over=None)
        self._counts, self._group = counts, group
        self.out_features, self.in_features = original.weight.shape

    def forward(self, inputs: Tensor) -> Tensor:
        logits = super().forward(inputs)
        if self._group.size == 1:
            return logits
        if short := max(self._counts) - logits.shape[-1]:
            logits = functional.pad(logits, (0, short))
        shares = self._group.collectives.gather(logits.detach().contiguous())
        whole = torch.cat([s[..., :n] for s, n in zip(shares, self._counts, strict=True)], dim=-1)
        return _from_all_ranks(whole, logits)


class VocabularyLookup:
    """Wraps any embedding class: each token's row comes from the rank that has it."""

    def __init__(self, embedding: nn.Embedding, mine: range, group: Group, device: Any) -> None:
        # A table, not arithmetic, so that an id past the vocabulary still raises on every rank.
        rows = torch.full((embedding.num_embeddings, 1), -1, dtype=torch.int32)
        rows[mine.start : mine.stop, 0] = torch.arange(len(mine))
        self._rows, self._group = rows.to(device), group
        embedding.padding_idx = None  # it matters to gradients only
        wrap_method(embedding, "forward", self._look_up)

    def _look_up(self, forward: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
        rows = functional.embedding(ids, self._rows)
        vectors = forward(rows.squeeze(-1).clamp(min=0))
        return summed(vectors.masked_fill_(rows < 0, 0), self._group)


class NormAcrossHeads(nn.Module):
    """OLMo's RMS norm over all heads at once. `copies` ranks hold these same heads."""

    def __init__(self, original: Any, copies: int, group: Group) -> None:
        super().__init__()
        self.weight, self._epsilon = original.weight, original.variance_epsilon
        self._divisor, self._group = copies * len(original.weight), group

    def forward(self, inputs: Tensor) -> Tensor:
        wide = inputs.float()
        variance = summed(wide.square().sum(-1, keepdim=True) / self._divisor, self._group)
        normed: Tensor = self.weight * (wide * torch.rsqrt(variance + self._epsilon))
        return normed.to(inputs.dtype)
