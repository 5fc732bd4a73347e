"""Views that pick, join, reorder or redivide rows."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np

from shardprep.base.dtypes import Array
from shardprep.geometry.cuts import Shape
from shardprep.tensors.stored import Flat
from shardprep.tensors.tensor import RowReader, Tensor


class _RowRange(Tensor):
    def __init__(self, source: Tensor, start: int, count: int) -> None:
        super().__init__(source.dtype, (count, source.width), source.extent)
        self._source, self._start = source, start

    def blocks(self, first: int = 0) -> Iterator[Array]:
        reader = RowReader(self._source, self._start + first * self.step)
        for _, block in self.buffers(first):
            reader.fill(block)
            yield block


def row_range(source: Tensor, start: int, count: int) -> Tensor:
    if isinstance(source, Flat):
        return source.part(start * source.width, (count, source.width))
    return _RowRange(source, start, count)


class Reshaped(Tensor):
    def __init__(self, source: Tensor, shape: Shape) -> None:
        super().__init__(source.dtype, shape, source.extent)
        self.source = source

    def blocks(self, first: int = 0) -> Iterator[Array]:
        source, left = self.source, np.empty(0)
        skipped_blocks, skip = divmod(
            first * self.step * self.width, source.step * source.width or 1
        )
        blocks = source.blocks(skipped_blocks)
        for _, block in self.buffers(first):
            unfilled = block.reshape(-1)
            while unfilled.size:
                if not left.size:
                    left, skip = next(blocks).reshape(-1)[skip:], 0
                count = min(left.size, unfilled.size)
                unfilled[:count] = left[:count]
                unfilled, left = unfilled[count:], left[count:]
            yield block


def reshaped(source: Tensor, shape: Shape) -> Tensor:
    if source.shape == shape:
        return source
    return source.part(0, shape) if isinstance(source, Flat) else Reshaped(source, shape)


class Joined(Tensor):
    """Matrices of one width, or vectors, one after another. `shape` can make them a stack."""

    def __init__(self, sources: Sequence[Tensor], shape: Shape | None = None) -> None:
        shape = shape or (sum(source.rows for source in sources), *sources[0].shape[1:])
        super().__init__(sources[0].dtype, shape, sources[0].extent)
        self.sources = sources

    @cached_property
    def starts_by_matrix(self) -> list[int]:
        """Each source's first row. Empty unless each is a matrix that lies within one of ours."""
        starts, height = (
            list(accumulate((s.rows for s in self.sources[:-1]), initial=0)),
            self.shape[-2],
        )
        fits = (
            len(source.shape) == 2 and 0 < source.rows <= height - start % height
            for source, start in zip(self.sources, starts, strict=True)
        )
        return starts if height and all(fits) else []

    def blocks(self, first: int = 0) -> Iterator[Array]:
        readers, left = self._readers(first * self.step), 0
        for _, block in self.buffers(first):
            unfilled = block
            while len(unfilled):
                if not left:
                    reader, left = next(readers)
                count = min(left, len(unfilled))
                reader.fill(unfilled[:count])
                unfilled, left = unfilled[count:], left - count
            yield block

    def _readers(self, skipped: int) -> Iterator[tuple[RowReader, int]]:
        """Each with the rows it has left. One at a time, since each holds a block."""
        for source in self.sources:
            if skipped < source.rows:
                yield RowReader(source, skipped), source.rows - skipped
            skipped = max(0, skipped - source.rows)


class Regrouped(Tensor):
    """Each run is `groups` groups of `size` rows. All their first rows come first, and so on."""

    def __init__(self, source: Tensor, groups: int, size: int) -> None:
        super().__init__(source.dtype, source.shape, source.extent)
        self._source, self._groups, self._size = source, groups, size

    def blocks(self, first: int = 0) -> Iterator[Array]:
        run = self._groups * self._size
        for row, block in self.buffers(first):
            before = row % run
            count = before + len(block) + -(row + len(block)) % run
            runs = row_range(self._source, row - before, count).whole()
            regrouped = runs.reshape(-1, self._groups, self._size, self.width).swapaxes(1, 2)
            block[...] = regrouped.reshape(-1, self.width)[before : before + len(block)]
            yield block
