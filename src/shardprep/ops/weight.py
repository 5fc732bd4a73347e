"""What the products take: the one form of every encoding, and the expert of each row."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import gcd
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Kind = Literal["int8", "uint8", "uint4", "e4m3", "e5m2", "e2m1", "float"]

_SCALE_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.uint8)


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """E matrices of N outputs by K inputs, whose values are (code - zero) * scale * factor."""

    kind: Kind
    codes: Tensor  # [E, N, K]; for four bits [E, N, ceil(K / 2)], the first in the low nibble
    inputs: int  # K
    scales: Tensor | None = None  # [E, ceil(N / r), G]; uint8 is an exponent, biased by 127
    tile: tuple[int, int] = (1, 1)  # (r, c): element (n, k) takes scales[e, n // r, k // c]
    zeros: Tensor | int | None = None  # uint8, shaped like the scales
    factors: Tensor | None = None  # float32 [E, S], for S equal runs of rows
    groups: Tensor | None = None  # int32 [E, K]: each input's scale column, in place of k // c
    run: int = 1  # `groups` changes only at multiples of this power of two

    @property
    def experts(self) -> int:
        return self.codes.shape[0]

    @property
    def outputs(self) -> int:
        return self.codes.shape[1]

    @property
    def codes_per_byte(self) -> int:
        return 2 if self.kind in ("uint4", "e2m1") else 1

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def check(self) -> None:
        """The GPU's kernels trust these shapes, and would read past a tensor that is too small."""
        width = -(-self.inputs // self.codes_per_byte)
        _require(self.codes.ndim == 3 and self.codes.shape[2] == width, "codes' shape")
        if self.kind == "float":
            extras = (self.scales, self.zeros, self.factors, self.groups)
            _require(self.codes.is_floating_point(), "codes' type")
            _require(all(extra is None for extra in extras), "scales")
            return
        _require(self.codes.element_size() == 1, "codes' type")
        scales, zeros, factors, groups = self.scales, self.zeros, self.factors, self.groups
        _require(scales is not None and scales.dtype in _SCALE_TYPES and scales.ndim == 3, "scales")
        if scales is None or not self.codes.numel():
            return
        rows, columns = self.tile
        _require(min(self.tile) > 0, "tile")
        _require(scales.shape[:2] == (self.experts, -(-self.outputs // rows)), "scales' shape")
        if groups is None:
            _require(scales.shape[2] == -(-self.inputs // columns), "scales' shape")
        else:
            _require(groups.shape == (self.experts, self.inputs), "groups' shape")
            _require(groups.dtype == torch.int32, "groups' type")
            _require(bool(((groups >= 0) & (groups < scales.shape[2])).all()), "groups' range")
        _require(zeros is None or "int" in self.kind, "zeros")
        if isinstance(zeros, Tensor):
            _require(zeros.shape == scales.shape and zeros.dtype == torch.uint8, "zeros")
        if factors is not None:
            _require(factors.ndim == 2 and len(factors) == self.experts, "factors' shape")
            _require(self.outputs % factors.shape[1] == 0, "factors' shape")
            _require(factors.dtype == torch.float32, "factors' type")


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"A packed weight is inconsistent in its {what}.")


def unpack_nibbles(codes: Tensor, count: int) -> Tensor:
    return torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)[..., :count]


def joined(weights: Sequence[PackedWeight], dimension: int) -> PackedWeight | None:
    """More matrices (dimension 0) or more rows (1). None if their forms differ.

    For more rows, scales and factors are repeated as far as it takes for one tile to fit all.
    """

    def form(weight: PackedWeight) -> object:
        kinds = {name: (t.dtype, t.shape[1 + dimension :]) for name, t in weight.tensors.items()}
        return vars(weight) | kinds | {"tile": weight.tile[dimension:]}

    first, *others = weights
    if not others:
        return first
    if any(form(other) != form(first) for other in others) or (
        dimension and first.groups is not None
    ):
        return None
    members: dict[str, Any] = {}
    for name, member in first.tensors.items():
        dtype = torch.uint8 if member.itemsize == 1 else member.dtype  # torch can't join its FP8
        parts = [weight.tensors[name].view(dtype) for weight in weights]
        if dimension and name != "codes":
            runs = [
                w.outputs // part.shape[1] if name == "factors" else min(w.tile[0], w.outputs)
                for w, part in zip(weights, parts, strict=True)
            ]  # the rows that share a value
            rows = gcd(*runs, *(weight.outputs for weight in weights)) or 1
            parts = [
                part.repeat_interleave(max(1, run // rows), 1)[:, : weight.outputs // rows]
                for weight, part, run in zip(weights, parts, runs, strict=True)
            ]
            if name == "scales":
                members["tile"] = rows, first.tile[1]
        members[name] = torch.cat(parts, dimension).view(member.dtype)
    return replace(first, **members)


class ExpertBlocks(NamedTuple):
    experts: Tensor  # [blocks]; the unused blocks come last, and have -1
    pairs: Tensor  # [blocks, size]; -1 where a block is not full


@dataclass(eq=False)
class Routing:
    """A pair is one token with one of its experts. A token's pairs are neighbours."""

    chosen: Tensor  # [pairs]: the expert of each
    experts: int
    blocks: dict[int, ExpertBlocks] = field(default_factory=dict)  # by size, for the next product

    def most_blocks(self, size: int) -> int:
        """A bound that needs no look at the choices, which only the device knows."""
        pairs = len(self.chosen)
        used = min(self.experts, pairs)
        return used + (pairs - used) // size
