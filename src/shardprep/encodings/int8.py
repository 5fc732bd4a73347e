"""Weight-only int8: one float32 scale for each output channel, taken over the uncut tensor."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from shardprep.base.dtypes import Array
from shardprep.base.errors import ShardprepError
from shardprep.encodings.encoding import Encoded, Matrix, Members, Writable
from shardprep.encodings.plain import PLAIN
from shardprep.families.blueprint import Weight
from shardprep.geometry.axes import Axes
from shardprep.tensors.floats import scratch, widen
from shardprep.tensors.tensor import Tensor

_SCALES = "_scale"


class _Quantized(Tensor):
    def __init__(self, source: Tensor, output_axis: int, name: str) -> None:
        super().__init__("I8", source.shape, source.extent)
        self._source, self._by_row, self._name = source, output_axis == 0, name
        self._scales: Array | None = None  # left by a whole reading, for `_Scales` to take

    def blocks(self, first: int = 0) -> Iterator[Array]:
        # A channel that is a column ends only with the last block, so it takes a first pass.
        scales = np.empty(self.rows, np.float32) if self._by_row else self._measure()
        for block, (row, out) in zip(self._source.blocks(first), self.buffers(first), strict=True):
            values = scratch("int8", block)
            widen(block, values)
            if self._by_row:
                scales[row : row + len(block)] = self._scales_of(values)
            divisor = scales[row : row + len(block), None] if self._by_row else scales
            values /= divisor
            np.rint(values, out=out, casting="unsafe")
            yield out
        if first == 0 or not self._by_row:
            self._scales = scales

    def take_scales(self) -> Array:
        scales, self._scales = self._scales, None
        return self._measure() if scales is None else scales

    def _measure(self) -> Array:
        found: list[Array] = []
        for block in self._source.blocks():
            values = scratch("int8", block)
            widen(block, values)
            found.append(self._scales_of(values))
            if not self._by_row:
                found = [np.maximum.reduce(found)]
        return np.concatenate(found)

    def _scales_of(self, values: Array) -> Array:
        axis = int(self._by_row)
        largest: Array = np.maximum(values.max(axis), -values.min(axis))
        if not np.isfinite(largest).all():
            raise ShardprepError(
                f"{self._name} holds an infinity or a NaN, which int8 cannot represent. "
                "Split without --quantize, or use an undamaged checkpoint."
            )
        return np.maximum(largest / np.float32(127), np.finfo(np.float32).tiny)


class _Scales(Tensor):
    """Has its weight's extent, so that one thread reads the two in turn and the source once."""

    def __init__(self, weight: _Quantized, count: int) -> None:
        super().__init__("F32", (count,), weight.extent)
        self._weight = weight

    def blocks(self, first: int = 0) -> Iterator[Array]:
        scales = self._weight.take_scales()
        for row in range(first * self.step, self.rows, self.step):
            yield scales[row : row + self.step, None]


class _Dequantized(Tensor):
    def __init__(self, weight: Tensor, scales: Tensor, output_axis: int) -> None:
        super().__init__("F32", weight.shape, weight.extent)
        self.weight, self.scales, self._by_row = weight, scales, output_axis == 0

    def blocks(self, first: int = 0) -> Iterator[Array]:
        scales = self.scales.whole()
        for block, (row, out) in zip(self.weight.blocks(first), self.buffers(first), strict=True):
            np.multiply(block, scales[row : row + len(out), None] if self._by_row else scales, out)
            yield out


@dataclass(frozen=True)
class Int8(Writable):
    output_axis: int
    name = "int8"

    def decode(self, members: Members) -> Tensor:
        return _Dequantized(members[""], members[_SCALES], self.output_axis)

    def encode(self, values: Tensor, dtype: str, name: str) -> Tensor:
        if isinstance(values, Encoded) and values.encoding == self:
            return values  # a reshard rounds nothing again
        codes = _Quantized(values, self.output_axis, name)
        return Encoded(self, {"": codes, _SCALES: _Scales(codes, values.shape[self.output_axis])})

    def member_axes(self, axes: Axes) -> dict[str, Axes]:
        return {"": axes, _SCALES: (axes[self.output_axis],)}

    def values(self, members: Mapping[str, Matrix]) -> Matrix:
        """Widening for torch's ordinary product beats its int8 one; see docs/performance.md."""
        scales = members[_SCALES]
        widened: Matrix = members[""] * (scales if self.output_axis else scales[:, None])
        return widened


def int8_for(weight: Weight) -> Writable:
    return PLAIN if weight.output_axis is None else Int8(weight.output_axis)
