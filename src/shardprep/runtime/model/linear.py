"""Linear layers that hold one rank's share."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardprep.encodings import encoding_for
from shardprep.encodings.encoding import Writable
from shardprep.families.blueprint import Blueprint, Weight
from shardprep.geometry.axes import shape_of
from shardprep.runtime.model.layers import from_all_ranks, summed
from shardprep.runtime.ranks.world import Group


class ShardLinear(nn.Module):
    """Not an `nn.Linear`, which DeepSpeed would cut again if it is the output head."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, original: Any, transposed: bool, sum_over: Group | None) -> None:
        super().__init__()
        self.register_parameter("weight", original.weight)
        self.register_parameter("bias", original.bias)
        self._transposed, self._sum_over = transposed, sum_over

    def product(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(inputs, self.weight.T if self._transposed else self.weight, bias)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.product(inputs, None if self._sum_over else self.bias)
        if self._sum_over:
            outputs = summed(outputs, self._sum_over)
            if self.bias is not None:
                outputs += self.bias
        return outputs


class VocabularyHead(ShardLinear):
    """Computes this rank's tokens' logits, and gathers the rest."""

    def __init__(self, original: Any, counts: list[int], group: Group) -> None:
        super().__init__(original, transposed=False, sum_over=None)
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
        return from_all_ranks(whole, logits)


def encode_linears(model: Any, blueprint: Blueprint, quantize: str | None) -> None:
    paths = {blueprint.bare(f"{path}."): path for path, _ in model.named_modules()}
    for name, weight in blueprint.weights.items():
        encoding = encoding_for(weight, quantize)
        if len(encoding.member_axes(weight.axes)) > 1:
            path = paths[blueprint.bare(name.removesuffix("weight"))]
            model.set_submodule(path, _EncodedLinear(model.get_submodule(path), weight, encoding))


class _EncodedLinear(ShardLinear):
    def __init__(self, original: Any, weight: Weight, encoding: Writable) -> None:
        super().__init__(original, bool(weight.output_axis), getattr(original, "_sum_over", None))
        self._members, self._encoding = encoding.member_axes(weight.axes), encoding
        for suffix, axes in self._members.items():
            member = nn.Parameter(original.weight.new_empty(shape_of(axes)))
            self.register_parameter(f"weight{suffix}", member)

    def product(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        weight = self._encoding.values({s: getattr(self, f"weight{s}") for s in self._members})
        weight = weight.T if self._transposed else weight
        return functional.linear(inputs.to(weight.dtype), weight, bias)
