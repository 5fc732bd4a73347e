"""Where a tensor is cut, and how the cut falls on the blocks that stream through memory.

Any tensor is handled as a matrix: its last axis is the width, and a vector is one column. It
streams in blocks of whole rows. A rank's ranges ascend, so its piece of a block is one contiguous
run of its share. The block size is part of the file format, because checksums go by block.
"""

from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from shardprep.base import limits
from shardprep.base.dtypes import Array, as_bits
from shardprep.base.json_files import is_count

BLOCK_ELEMENTS = 2**20

Shape = tuple[int, ...]
Ranges = tuple[tuple[int, int], ...]


class Cut(NamedTuple):
    axis: int
    ranges: tuple[Ranges, ...]  # by rank: ascending, disjoint [start, stop) along the axis


def is_shape(value: object) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) <= limits.DIMENSIONS
        and all(is_count(size) for size in value)
        and prod(size or 1 for size in value) < 2**56
    )


def matrix_shape(shape: Shape) -> tuple[int, int]:
    return (prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (prod(shape), 1)


def rows_per_block(width: int) -> int:
    return max(1, BLOCK_ELEMENTS // max(1, width))


class Pieces:
    """Each rank's piece of each block of one tensor. With no cut, every rank gets it all."""

    def __init__(self, shape: Shape, cut: Cut | None, tp: int) -> None:
        self.rows, self.width = matrix_shape(shape)
        self.step = rows_per_block(self.width)
        self.blocks = -(-self.rows // self.step) if self.width else 0
        self.by_column = cut is not None and 0 < cut.axis == len(shape) - 1
        if cut is None:
            self.shapes = [shape] * tp
            self._period = max(1, self.rows)
            self._ranges: list[Ranges] = [((0, self.rows),)] * tp
        else:
            self.shapes = [
                (*shape[: cut.axis], sum(b - a for a, b in ranges), *shape[cut.axis + 1 :])
                for ranges in cut.ranges
            ]
            # A cut on an outer axis keeps the same runs of rows out of every `period` rows.
            inner = prod(shape[cut.axis + 1 : -1])
            self._period = max(1, shape[cut.axis] * inner)
            self._ranges = [tuple((a * inner, b * inner) for a, b in r) for r in cut.ranges]
        self.sizes = [prod(share) for share in self.shapes]

    def offset(self, rank: int, block: int) -> int:
        """How many elements of the rank's share come before this block."""
        row = min(block * self.step, self.rows)
        if self.by_column:
            return row * self.shapes[rank][-1]
        periods, rest = divmod(row, self._period)
        kept = sum(periods * (b - a) + min(max(rest - a, 0), b - a) for a, b in self._ranges[rank])
        return kept * self.width

    def take(self, rank: int, block: int, rows: Array, scratch: Array) -> Array:
        """The rank's piece of `rows`, contiguous: a view where one will do, else in `scratch`."""
        views = list(self._views(rank, block, as_bits(rows)))
        if len(views) == 1 and views[0].flags.c_contiguous:
            return views[0]
        piece = as_bits(scratch).reshape(-1)[: sum(view.size for view in views)]
        if piece.size:
            np.concatenate(views, axis=int(self.by_column), out=self._as_matrix(rank, piece))
        return piece

    def put(self, rank: int, block: int, piece: Array, rows: Array) -> None:
        """The inverse of `take`."""
        if not piece.size:
            return
        matrix, at = self._as_matrix(rank, as_bits(piece)), 0
        for view in self._views(rank, block, as_bits(rows)):
            count = view.shape[self.by_column]
            view[...] = matrix[:, at : at + count] if self.by_column else matrix[at : at + count]
            at += count

    def _as_matrix(self, rank: int, piece: Array) -> Array:
        return piece.reshape(-1, self.shapes[rank][-1] if self.by_column else self.width)

    def _views(self, rank: int, block: int, rows: Array) -> Iterator[Array]:
        if self.by_column:
            yield from (rows[:, a:b] for a, b in self._ranges[rank])
            return
        for base in range(-(block * self.step % self._period), len(rows), self._period):
            for a, b in self._ranges[rank]:
                if base + b > 0 and base + a < len(rows):
                    yield rows[max(base + a, 0) : base + b]


pieces_of = lru_cache(maxsize=4096)(Pieces)
