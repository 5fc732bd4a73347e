"""A tensor that is never held whole: sources and views alike hand out blocks of rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from shardprep.base.dtypes import NUMPY, WIDTH, Array
from shardprep.geometry.cuts import Cut, Shape, matrix_shape, rows_per_block
from shardprep.storage.files import Extent, File

Note = Callable[[int, int, Array], None]  # a stored rank, a block, and its hashes from there on


class Placement(NamedTuple):
    """Where a tensor's own bytes lie: a row-major share for each of `tp` stored ranks."""

    cut: Cut | None
    tp: int
    start: Callable[[int], tuple[File, int]]  # by rank
    note: Note | None = None  # if its pieces have hashes: takes those of the ones that are read
    check: Callable[[], None] | None = None  # if a CRC covers it: reads all that this covers


class Tensor(ABC):
    """Holds no data and no position, so any number of threads can read one."""

    __slots__ = ("dtype", "extent", "rows", "shape", "step", "width")  # there may be 500,000

    def __init__(self, dtype: str, shape: Shape, extent: Extent | None) -> None:
        self.dtype = dtype
        self.shape = shape
        self.extent = extent  # where most of its bytes lie, so that files are read in order
        self.rows, self.width = matrix_shape(shape)
        self.step = rows_per_block(self.width)

    @abstractmethod
    def blocks(self, first: int = 0) -> Iterator[Array]:
        """Contiguous `[step, width]` arrays from block `first` on; the last may be shorter.

        Each is the caller's to read or overwrite until it asks for the next.
        """

    def placement(self) -> Placement | None:
        """None if its values are computed, and can be had only from `blocks`."""
        return None

    def narrowed(self, start: int, stop: int) -> "Tensor | None":
        """That range of its first axis, if it costs less than the blocks that hold it."""
        return None

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * WIDTH[self.dtype]

    def buffers(self, first: int) -> Iterator[tuple[int, Array]]:
        """For each block, its first row and an array to fill. All share one allocation."""
        if self.width:
            buffer = np.empty((min(self.step, self.rows), self.width), NUMPY[self.dtype])
            for row in range(first * self.step, self.rows, self.step):
                yield row, buffer[: self.rows - row]

    def whole(self) -> Array:
        """Only for small tensors: scales and LoRA factors."""
        values = np.empty((self.rows, self.width), NUMPY[self.dtype])
        RowReader(self).fill(values)
        return values.reshape(self.shape)


class RowReader:
    """Reads a tensor's rows in order, in counts that need not match its blocks."""

    def __init__(self, tensor: Tensor, start: int = 0) -> None:
        first, self._skip = divmod(start, tensor.step)
        self._blocks = tensor.blocks(first)
        self._left: Array = np.empty(0)

    def fill(self, rows: Array) -> None:
        while rows.size:
            if not len(self._left):
                self._left, self._skip = next(self._blocks)[self._skip :], 0
            count = min(len(rows), len(self._left))
            rows[:count] = self._left[:count]
            rows, self._left = rows[count:], self._left[count:]
