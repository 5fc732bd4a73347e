"""Tensors as they lie in a file."""

from collections.abc import Callable, Iterator
from math import prod

import numpy as np

from shardprep.base.dtypes import WIDTH, Array, raw_bytes
from shardprep.geometry.cuts import Shape
from shardprep.storage.files import Extent, File
from shardprep.tensors.tensor import Tensor


class Stored(Tensor):
    """Row-major bytes, `offset` past `base()`: a zip member's start costs a read to find."""

    extent: Extent

    def __init__(
        self,
        dtype: str,
        shape: Shape,
        file: File,
        offset: int,
        base: Callable[[], int] = int,
        extent: Extent | None = None,
    ) -> None:
        super().__init__(dtype, shape, extent)
        self.extent = extent or Extent(file, offset, offset + self.nbytes)
        self._file, self._offset, self._base = file, offset, base

    def blocks(self, first: int = 0) -> Iterator[Array]:
        start, row_bytes = self._base() + self._offset, self.width * WIDTH[self.dtype]
        with self._file.cursor(start + first * self.step * row_bytes, start + self.nbytes) as data:
            for row, block in self.buffers(first):
                data.read_at(start + row * row_bytes, raw_bytes(block))
                yield block

    def part(self, skipped: int, shape: Shape) -> "Stored":
        """The elements from `skipped` on, in another shape."""
        before = skipped * WIDTH[self.dtype]
        after = self.nbytes - before - prod(shape) * WIDTH[self.dtype]
        extent = Extent(self._file, self.extent.start + before, self.extent.stop - after)
        return Stored(self.dtype, shape, self._file, self._offset + before, self._base, extent)


class Strided(Tensor):
    """Any other view that torch can save. Rare, so read simply: a row at a time."""

    def __init__(self, storage: Stored, offset: int, shape: Shape, strides: Shape) -> None:
        super().__init__(storage.dtype, shape, storage.extent)
        self._storage, self._offset = storage, offset
        self._row_shape = shape[:-1] if len(shape) > 1 else shape
        self._row_strides = strides[: len(self._row_shape)]
        self._gap = strides[-1] if len(shape) > 1 else 1

    def blocks(self, first: int = 0) -> Iterator[Array]:
        per_read = max(1, 2**20 // max(1, self._gap))
        for start, block in self.buffers(first):
            index = np.unravel_index(np.arange(start, start + len(block)), self._row_shape)
            for row, offset in zip(block, np.dot(self._row_strides, index), strict=True):
                for column in range(0, self.width, per_read):
                    self._read(row[column : column + per_read], int(offset) + column * self._gap)
            yield block

    def _read(self, values: Array, offset: int) -> None:
        span = self._storage.part(self._offset + offset, ((len(values) - 1) * self._gap + 1,))
        values[:] = span.whole()[:: self._gap or 1]
