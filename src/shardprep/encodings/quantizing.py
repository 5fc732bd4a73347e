"""`--quantize`: 8-bit codes with a float32 scale for each output channel of the uncut weight."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache, partial

import numpy as np

from shardprep.base.dtypes import NUMPY, Array
from shardprep.base.errors import ShardprepError, UsageError
from shardprep.encodings.decoding import Encoded
from shardprep.encodings.encoding import Along, Encoding, Kind, Member, Target, target_of
from shardprep.encodings.stacks import is_routed
from shardprep.families.blueprint import Blueprint
from shardprep.geometry.cuts import Shape
from shardprep.tensors.floats import look_up, scratch, widen
from shardprep.tensors.rows import row_range
from shardprep.tensors.tensor import Tensor


@dataclass(frozen=True)
class Quantizer:
    name: str
    kind: Kind
    dtype: str
    largest: int  # code
    round: Callable[[Array, Array], object]  # float32 values, which it may spoil, into codes
    survives_casts: bool  # whether its shards stay quantized in a reshard with --dtype

    @lru_cache(maxsize=256)  # noqa: B019 (the two instances live for good)
    def encoding(self, shape: Shape, output_axis: int, has_suffix: bool) -> Encoding:
        axes, stem = tuple(map(Along, range(len(shape)))), ".weight" if has_suffix else ""
        codes = Member("codes", stem, self.dtype, axes)
        scales = Member("scales", f"{stem}_scale", "F32", (*axes[:-2], axes[output_axis]))
        return Encoding(self.name, self.kind, (codes, scales), shape)

    def encode(self, name: str, values: Tensor, output_axis: int) -> Encoded:
        codes = _Codes(self, values, output_axis, name)
        encoding = self.encoding(values.shape, output_axis, name.endswith(".weight"))
        return Encoded(encoding, (codes, _Scales(codes)))


def _round_to_e4m3(values: Array, out: Array) -> None:
    """The high half of each float decides, once its lowest bit says that more bits followed."""
    bits, halves = values.view(np.uint32), scratch("halves", values, "U32")
    np.bitwise_and(bits, 0xFFFF, out=halves)
    halves += 0xFFFF
    halves |= bits
    halves >>= 16
    look_up(_e4m3_table(), halves, out.view(np.uint8))


@cache
def _e4m3_table() -> Array:
    values = (np.arange(2**16, dtype=np.uint32) << 16).view(np.float32)
    with np.errstate(all="ignore"):
        return np.clip(values, -448, 448).astype(NUMPY["F8_E4M3"]).view(np.uint8)


QUANTIZERS = {
    "int8": Quantizer("int8", "int8", "I8", 127, partial(np.rint, casting="unsafe"), True),
    "fp8": Quantizer("FP8", "e4m3", "F8_E4M3", 448, _round_to_e4m3, False),
}


def check_quantize(quantize: str | None) -> None:
    if quantize is not None and quantize not in QUANTIZERS:
        raise UsageError(f"--quantize {quantize} is not supported. Use {' or '.join(QUANTIZERS)}.")


def quantizable(blueprint: Blueprint, name: str, experts: bool = True) -> Target | None:
    """The attention and MLP linears, and the routed experts' matrices."""
    weight = blueprint.weights.get(name)
    if weight and (weight.output_axis is not None or (experts and is_routed(blueprint, name))):
        return target_of(name, weight)
    return None


class _Codes(Tensor):
    __slots__ = (
        "_by_row",
        "_name",
        "_quantizer",
        "_scales",
        "_source",
        "_were_taken",
        "scales_shape",
    )

    def __init__(self, quantizer: Quantizer, source: Tensor, output_axis: int, name: str) -> None:
        super().__init__(quantizer.dtype, source.shape, source.extent)
        self._quantizer, self._source, self._name = quantizer, source, name
        self._by_row = output_axis < len(self.shape) - 1
        self.scales_shape = (*self.shape[:-2], self.shape[output_axis])
        self._scales: Array | None = None  # left by a whole reading, for `_Scales` to take
        self._were_taken = False  # in a bucket the scales are written first

    def blocks(self, first: int = 0) -> Iterator[Array]:
        # A channel that is a column ends only with its matrix, so it takes a first pass.
        scales = np.empty((self.rows, 1), np.float32) if self._by_row else self._measure()
        for (row, values), (_, out) in zip(self._widened(first), self.buffers(first), strict=True):
            if self._by_row:
                scales[row : row + len(out), 0] = self._scales_of(values, 1)
                values /= scales[row : row + len(out)]
            else:
                for matrix, rows in self._by_matrix(row, values):
                    rows /= scales[matrix]
            self._quantizer.round(values, out)
            yield out
        if (first == 0 or not self._by_row) and not self._were_taken:
            self._scales = scales

    def of_rows(self, start: int, stop: int) -> "_Codes | None":
        """Of a matrix whose rows each have a scale, those alone."""
        if not self._by_row or len(self.shape) != 2:
            return None
        return _Codes(self._quantizer, row_range(self._source, start, stop - start), 0, self._name)

    def take_scales(self) -> Array:
        scales, self._scales, self._were_taken = self._scales, None, True
        return self._measure() if scales is None else scales

    def _widened(self, first: int) -> Iterator[tuple[int, Array]]:
        for index, block in enumerate(self._source.blocks(first), first):
            widen(block, values := scratch("quantized", block))
            yield index * self.step, values

    def _by_matrix(self, row: int, values: Array) -> Iterator[tuple[int, Array]]:
        height = self.shape[-2]
        for matrix in range(row // height, -(-(row + len(values)) // height)):
            yield matrix, values[max(0, matrix * height - row) : (matrix + 1) * height - row]

    def _measure(self) -> Array:
        if self._by_row:
            return np.concatenate([self._scales_of(values, 1) for _, values in self._widened(0)])
        scales = np.zeros((self.rows // self.shape[-2], self.width), np.float32)
        for row, values in self._widened(0):
            for matrix, rows in self._by_matrix(row, values):
                np.maximum(scales[matrix], self._scales_of(rows, 0), out=scales[matrix])
        return scales

    def _scales_of(self, values: Array, axis: int) -> Array:
        largest: Array = np.maximum(values.max(axis), -values.min(axis))
        if not np.isfinite(largest).all():
            raise ShardprepError(
                f"{self._name} holds an infinity or a NaN, which {self._quantizer.name} cannot "
                "represent. Split without --quantize, or use an undamaged checkpoint."
            )
        return np.maximum(largest / np.float32(self._quantizer.largest), np.finfo(np.float32).tiny)


class _Scales(Tensor):
    """Has its codes' extent, so that one thread reads the two in turn and the source once."""

    __slots__ = ("_codes",)

    def __init__(self, codes: _Codes) -> None:
        super().__init__("F32", codes.scales_shape, codes.extent)
        self._codes = codes

    def narrowed(self, start: int, stop: int) -> Tensor | None:
        codes = self._codes.of_rows(start, stop)
        return codes and _Scales(codes)

    def blocks(self, first: int = 0) -> Iterator[Array]:
        scales = self._codes.take_scales().reshape(self.rows, self.width)
        for row in range(first * self.step, self.rows, self.step):
            yield scales[row : row + self.step].copy()
