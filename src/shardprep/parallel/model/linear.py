"""Linear layers that hold one rank's share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardprep.ops.linear import PackedLinear
from shardprep.ops.plain import dequantize
from shardprep.ops.weight import PackedWeight
from shardprep.parallel.model.layers import from_all_ranks, summed
from shardprep.parallel.ranks.world import Group


class _Widened(Tensor):
    """Stands for a packed weight where a model reads it. Its values are made on each use."""

    values_of: Callable[[], Tensor]

    def __new__(cls, packed: PackedLinear, dtype: torch.dtype, transposed: bool) -> "_Widened":
        def values() -> Tensor:
            matrix = dequantize(packed.stack.packed, dtype)[0]
            return matrix.T if transposed else matrix

        shape = (packed.out_features, packed.in_features)[:: -1 if transposed else 1]
        device = packed.stack.packed.codes.device
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        weight.values_of = values
        return weight

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def real(value: Any) -> Any:
            if isinstance(value, list):  # an operator's arguments nest no other way
                return list(map(real, value))
            return value.values_of() if isinstance(value, cls) else value

        return operation(*map(real, args), **{k: real(v) for k, v in (kwargs or {}).items()})


class ShardLinear(nn.Module):
    """Not an `nn.Linear`, which DeepSpeed would cut again if it is the output head."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, original: Any, transposed: bool, sum_over: Group | None) -> None:
        super().__init__()
        self.register_parameter("weight", original.weight)
        self.register_parameter("bias", original.bias)
        self._transposed, self._sum_over = transposed, sum_over
        self.packed: PackedLinear | None = None

    @property
    def sums(self) -> bool:
        return self._sum_over is not None

    def pack(self, weight: PackedWeight, dtype: torch.dtype, round_activations: bool) -> None:
        self.packed = PackedLinear(
            weight, None if self._sum_over else self.bias, round_activations=round_activations
        )
        del self.weight
        self.weight = _Widened(self.packed, dtype, self._transposed)

    def _product(self, inputs: Tensor) -> Tensor:
        if self.packed is not None:
            outputs: Tensor = self.packed(inputs)
            return outputs
        bias = None if self._sum_over else self.bias
        return functional.linear(inputs, self.weight.T if self._transposed else self.weight, bias)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self._product(inputs)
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
