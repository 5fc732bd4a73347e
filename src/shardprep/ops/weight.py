"""The one form in which every encoding reaches the products."""

from dataclasses import dataclass
from typing import Literal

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
        if scales is None or scales.dtype not in _SCALE_TYPES or scales.ndim != 3:
            raise _invalid("scales")
        if not self.codes.numel():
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


def _invalid(what: str) -> ValueError:
    return ValueError(f"A packed weight is inconsistent in its {what}.")


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise _invalid(what)


def unpack_nibbles(codes: Tensor, count: int) -> Tensor:
    return torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)[..., :count]
