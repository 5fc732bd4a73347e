"""A weight with what an adapter does to it, as float32."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from shardprep.base.dtypes import Array
from shardprep.storage.files import start_of
from shardprep.tensors.floats import scratch, widen
from shardprep.tensors.rows import row_range
from shardprep.tensors.tensor import Tensor

_BAND_ELEMENTS = 2**20  # of `up`, for several experts


@dataclass(frozen=True)
class Factors:
    """`scaling * up @ down` for each expert, or its transpose for an `[in, out]` weight."""

    down: Tensor  # [experts * rank, inputs]
    up: Tensor  # [outputs, rank * experts]: the experts' columns are interleaved
    scaling: float
    transposed: bool
    experts: int = 1
    side_by_side: bool = False  # `up` is [outputs, experts * rank] instead

    @property
    def rows(self) -> int:
        """Of one expert's update."""
        return self.down.width if self.transposed else self.up.rows

    def of(self, expert: int) -> tuple[Array, Array]:
        """The left and the right one."""
        rank = self.down.rows // self.experts
        down = _floats(row_range(self.down, expert * rank, rank))
        if self.experts == 1:
            up = _floats(self.up)
        else:
            count = max(1, _BAND_ELEMENTS // (self.up.rows * rank))
            up = _band(self, expert - expert % count, count)[expert % count]
        return (down.T, up.T) if self.transposed else (up, down)


@lru_cache(maxsize=8)
def _band(factors: Factors, first: int, count: int) -> Array:
    """Any one expert's columns take a pass over all of `up`, so a pass keeps its neighbours'."""
    up, experts = factors.up, factors.experts
    band = np.empty((min(count, experts - first), up.rows, up.width // experts), np.float32)
    for row in range(0, up.rows, up.step):
        # In small reads, which stay in the page cache for the next pass.
        rows = row_range(up, row, min(up.step, up.rows - row)).whole()
        if factors.side_by_side:
            by_expert = rows.reshape(len(rows), experts, -1).transpose(1, 0, 2)
        else:
            by_expert = rows.reshape(len(rows), -1, experts).transpose(2, 0, 1)
        band[:, row : row + up.step] = by_expert[first : first + count]
    return band


class WithLora(Tensor):
    """`weight` is a matrix or a stack of them, or the rows of a stack from `first_row` on."""

    def __init__(self, weight: Tensor, factors: Factors, first_row: int = 0) -> None:
        super().__init__("F32", weight.shape, weight.extent)
        self._weight, self._factors, self._first_row = weight, factors, first_row

    def blocks(self, first: int = 0) -> Iterator[Array]:
        factors, loaded = self._factors, -1
        for block, (row, out) in zip(self._weight.blocks(first), self.buffers(first), strict=True):
            update, done = scratch("lora", block), 0
            while done < len(block):
                expert, start = divmod(self._first_row + row + done, factors.rows)
                if expert != loaded:
                    (left, right), loaded = factors.of(expert), expert
                rows = left[start : start + len(block) - done]
                np.matmul(rows, right, out=update[done : done + len(rows)])
                done += len(rows)
            update *= np.float32(factors.scaling)
            widen(block, out)
            out += update
            yield out


class WithMagnitudes(Tensor):
    """DoRA: each row of a float32 matrix, or each column, scaled to a given length."""

    def __init__(self, directions: Tensor, magnitudes: Tensor, by_column: bool) -> None:
        super().__init__("F32", directions.shape, directions.extent)
        self._directions, self._magnitudes, self._by_column = directions, magnitudes, by_column

    def blocks(self, first: int = 0) -> Iterator[Array]:
        magnitudes = _floats(self._magnitudes).reshape(-1)
        if self._by_column:  # takes a pass of its own
            squares = np.zeros(self.width)
            for block in self._directions.blocks():
                squares += np.einsum("ij,ij->j", block, block, dtype=np.float64)
        for index, block in enumerate(self._directions.blocks(first), first):
            with np.errstate(all="ignore"):
                if self._by_column:
                    block *= (magnitudes / np.sqrt(squares)).astype(np.float32)
                else:
                    lengths = np.sqrt(np.einsum("ij,ij->i", block, block, dtype=np.float64))
                    wanted = magnitudes[index * self.step :][: len(block)]
                    block *= (wanted / lengths).astype(np.float32)[:, None]
            yield block


class WithRows(Tensor):
    """Some rows replaced. Any past the weight's own, up to `rows`, must be among them."""

    def __init__(self, weight: Tensor, rows: int, indices: Sequence[int], values: Tensor) -> None:
        super().__init__("F32", (rows, weight.width), weight.extent)
        self._weight, self._indices, self._values = weight, np.array(indices, np.int64), values

    def blocks(self, first: int = 0) -> Iterator[Array]:
        values, own = _floats(self._values), self._weight.blocks(first)
        for row, out in self.buffers(first):
            if row < self._weight.rows:
                block = next(own)
                widen(block, out[: len(block)])
            inside = (self._indices >= row) & (self._indices < row + len(out))
            out[self._indices[inside] - row] = values[inside]
            yield out


class Sum(Tensor):
    """A vector that is a weighted sum of others. With none, it is zeros."""

    def __init__(self, size: int, near: Tensor, *terms: tuple[Tensor, float]) -> None:
        super().__init__("F32", (size,), start_of(near.extent))
        self._terms = terms

    def blocks(self, first: int = 0) -> Iterator[Array]:
        for row, out in self.buffers(first):
            out[...] = 0
            for term, weight in self._terms:
                out += _floats(row_range(term, row, len(out))) * np.float32(weight)
            yield out


def _floats(small: Tensor) -> Array:
    return small.whole().astype(np.float32, copy=False)
