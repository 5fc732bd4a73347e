"""An encoded weight as a lazy tensor of floats."""

from collections.abc import Iterator, Sequence
from functools import cache
from math import prod

import numpy as np

from shardprep.base.dtypes import NUMPY, Array, as_bits
from shardprep.encodings.encoding import Encoding, Member, MemberRole
from shardprep.tensors.floats import look_up, widen
from shardprep.tensors.rows import reshaped
from shardprep.tensors.tensor import RowReader, Tensor
from shardprep.tensors.transposed import Transposed

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_BYTE_TYPES = {"int8": "I8", "uint8": "U8", "e4m3": "F8_E4M3", "e5m2": "F8_E5M2"}


class Encoded(Tensor):
    """Reads as its values, and keeps its members for whoever would store them as they are."""

    __slots__ = ("encoding", "members")

    def __init__(self, encoding: Encoding, members: Sequence[Tensor]) -> None:
        self.encoding, self.members = encoding, members
        super().__init__(_value_type(encoding), encoding.shape, members[0].extent)

    def decoded(self) -> Tensor:
        if self.encoding.kind == "float":
            return self.members[0]
        order = self.encoding.order
        return _Decoded(self) if order[-2] < order[-1] else Transposed(_Decoded(self))

    def blocks(self, first: int = 0) -> Iterator[Array]:
        return self.decoded().blocks(first)


def _value_type(encoding: Encoding) -> str:
    if encoding.kind == "float":
        return encoding.members[0].dtype
    return "BF16" if _is_microscaled(encoding) else "F32"


def _is_microscaled(encoding: Encoding) -> bool:
    """Four-bit floats, in pairs that share a power of two: bfloat16 holds them exactly."""
    codes, scales = encoding.members[:2]
    last, is_exponent = encoding.order[-1], scales.dtype in ("U8", "F8_E8M0")
    is_paired = codes.per(last) == 2 and scales.per(last) == 32
    return encoding.kind == "e2m1" and is_exponent and is_paired and not encoding.member("factor")


class _Window:
    """A member's rows for the weight's, which are asked for in ascending order."""

    def __init__(self, weight: Encoded, member: Member) -> None:
        self.member, order = member, weight.encoding.order
        *stack, self.per_row, self.per_column = map(member.per, order)
        sizes = [
            -(-weight.shape[axis] // per) if (per := member.per(axis)) else 1 for axis in order
        ]
        self._rows_per_matrix = sizes[-2] if any(stack) else 0
        tensor = weight.members[weight.encoding.members.index(member)]
        self._tensor = reshaped(tensor, (prod(sizes[:-1]), sizes[-1]))
        self._reader: RowReader | None = None
        self._start, self._held = 0, np.empty((0, sizes[-1]), NUMPY[tensor.dtype])

    def take(self, matrix: Array, within: Array, groups: Array | None = None) -> Array:
        if groups is not None:  # in no order, so all rows are held
            return self._read(0, self._tensor.rows)[groups[within]]
        index = matrix * self._rows_per_matrix + (within // self.per_row if self.per_row else 0)
        rows = self._read(int(index[0]), int(index[-1]) + 1)
        return rows if len(rows) == len(index) else rows[index - index[0]]

    def _read(self, start: int, stop: int) -> Array:
        if self._reader is None:
            self._reader, self._start = RowReader(self._tensor, start), start
        kept = self._held[start - self._start :]
        if len(kept) < stop - start:
            self._held = np.empty((stop - start, kept.shape[1]), kept.dtype)
            self._held[: len(kept)], self._start = kept, start
            self._reader.fill(self._held[len(kept) :])
        return self._held[start - self._start : stop - self._start]


class _Decoded(Tensor):
    """With its axes in the order of the codes."""

    def __init__(self, weight: Encoded) -> None:
        shape = tuple(weight.shape[axis] for axis in weight.encoding.order)
        super().__init__(weight.dtype, shape, weight.extent)
        self._weight, self._encoding = weight, weight.encoding

    def blocks(self, first: int = 0) -> Iterator[Array]:
        encoding, weight = self._encoding, self._weight
        read = [m for m in encoding.members if m.role not in ("groups", "spare")]
        windows = {member.role: _Window(weight, member) for member in read}
        row_groups = column_groups = None
        if groups := encoding.member("groups"):
            order = weight.members[encoding.members.index(groups)].whole()
            by_row = groups.per(encoding.order[-2])
            row_groups, column_groups = (order, None) if by_row else (None, order)

        def apply(operation: np.ufunc, out: Array, values: Array) -> None:
            if column_groups is not None:
                operation(out, values[:, column_groups], out=out)
            else:
                _by_tile(operation, out, values, windows["scales"].per_column or self.width)

        for row, out in self.buffers(first):
            place = np.divmod(np.arange(row, row + len(out)), self.shape[-2])
            scales = windows["scales"].take(*place, row_groups)
            if self.dtype == "BF16":
                _look_up_pairs(windows["codes"].take(*place), scales, out)
                yield out
                continue
            scales = _as_floats(scales)
            if factor := windows.get("factor"):
                values = _as_floats(factor.take(*place))
                scales = scales / values if encoding.divides else scales * values
            zeros = self._zeros(windows, place, row_groups)
            codes = self._unpacked(windows["codes"].take(*place), windows["codes"], place[1])
            self._widen(codes[:, : self.width], out)
            with np.errstate(all="ignore"):
                if zeros is not None:
                    apply(np.subtract, out, zeros[:, : scales.shape[1]])
                elif encoding.zero:
                    out -= encoding.zero
                apply(np.divide if encoding.inverse_scales else np.multiply, out, scales)
            yield out

    def _zeros(
        self, windows: dict[MemberRole, _Window], place: tuple[Array, Array], groups: Array | None
    ) -> Array | None:
        if (window := windows.get("zeros")) is None:
            return None
        encoding, zeros = self._encoding, window.take(*place, groups)
        if window.member.dtype == "I32":
            if encoding.low_zeros == "word":
                zeros = zeros + np.int32(0xFFFFFFFF // (2**encoding.bits - 1))
            zeros = self._unpacked(zeros, window, place[1], windows["scales"].per_row)
            zeros = (zeros + (encoding.low_zeros == "each")) & (2**encoding.bits - 1)
        return zeros.astype(np.float32) + encoding.zero

    def _unpacked(
        self, words: Array, window: _Window, within: Array, per_row: int | None = 1
    ) -> Array:
        """One byte for each code. They are packed down the rows, if those are fewer than usual."""
        bits, lanes = self._encoding.bits, self._encoding.lanes
        if window.per_row and window.per_row != per_row:
            shifts = (bits * (within % window.per_row)).astype(f"u{words.itemsize}")
            lane: Array = (as_bits(words) >> shifts[:, None]).astype(np.uint8) & (2**bits - 1)
            return lane
        codes = np.ascontiguousarray(words).view(np.uint8)
        if bits == 4:
            codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(words), -1)
        return codes.reshape(-1, len(lanes))[:, lanes].reshape(len(words), -1) if lanes else codes

    def _widen(self, codes: Array, out: Array) -> None:
        kind = self._encoding.kind
        if kind in ("int8", "uint8", "uint4"):
            out[...] = codes.view(np.int8) if kind == "int8" else codes
        else:
            look_up(E2M1 if kind == "e2m1" else _byte_values(_BYTE_TYPES[kind]), codes, out)


def _by_tile(operation: np.ufunc, out: Array, values: Array, per: int) -> None:
    whole_tiles = out.shape[1] // per
    tiles, rest = out[:, : whole_tiles * per], out[:, whole_tiles * per :]
    tiles = tiles.reshape(len(out), whole_tiles, per)
    operation(tiles, values[:, :whole_tiles, None], out=tiles)
    operation(rest, values[:, -1:], out=rest)


def _as_floats(scales: Array) -> Array:
    """A scale that is an unsigned byte is a bare exponent."""
    out = np.empty(scales.shape, np.float32)
    widen(scales.view(NUMPY["F8_E8M0"]) if scales.dtype == np.uint8 else scales, out)
    return out


@cache
def _byte_values(dtype: str) -> Array:
    return np.arange(256, dtype=np.uint8).view(NUMPY[dtype]).astype(np.float32)


def _look_up_pairs(codes: Array, exponents: Array, out: Array) -> None:
    high = np.repeat(exponents.view(np.uint8).astype(np.uint16) << 8, 16, axis=1)
    indices = high[:, : codes.shape[1]] | codes.view(np.uint8)
    look_up(_value_pairs(), indices, out.view(np.uint32))


@cache
def _value_pairs() -> Array:
    """Indexed by `exponent << 8 | byte`: the byte's two values, packed in 32 bits."""
    byte = np.arange(256)
    pairs = np.stack([E2M1[byte & 15], E2M1[byte >> 4]], axis=-1).astype(np.float64)
    with np.errstate(over="ignore"):
        scaled = np.ldexp(pairs, (byte - 127)[:, None, None]).astype(np.float32)
    return np.ravel(scaled.astype(NUMPY["BF16"]).view(np.uint32))
