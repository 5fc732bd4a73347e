"""Tensors as they lie in a file."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from math import prod

import numpy as np

from shardprep.base.dtypes import WIDTH, Array, raw_bytes
from shardprep.geometry.cuts import Shape
from shardprep.storage.crc import ZipMember
from shardprep.storage.files import Extent, File
from shardprep.tensors.tensor import Placement, Tensor

Fill = Callable[[Array], None]  # puts the next elements in a contiguous array


class Flat(Tensor):
    """One whose elements can be read from any point on, at no cost."""

    __slots__ = ()

    @abstractmethod
    def part(self, skipped: int, shape: Shape) -> "Flat":
        """The elements from `skipped` on, in another shape."""


class Stored(Flat):
    """Row-major bytes, `offset` past `base()`: a zip member's start costs a read to find.

    Its bytes lie plainly in the file. Whoever reads them by other means skips the `member`'s CRC.
    """

    __slots__ = ("_base", "_file", "_offset", "member")

    extent: Extent

    def __init__(
        self,
        dtype: str,
        shape: Shape,
        file: File,
        offset: int,
        base: Callable[[], int] = int,
        extent: Extent | None = None,
        member: ZipMember | None = None,
    ) -> None:
        super().__init__(dtype, shape, extent)
        self.extent = extent or Extent(file, offset, offset + self.nbytes)
        self._file, self._offset, self._base, self.member = file, offset, base, member

    def blocks(self, first: int = 0) -> Iterator[Array]:
        with self.reading(first * self.step * self.width) as fill:
            for _, block in self.buffers(first):
                fill(block)
                yield block

    def placement(self) -> Placement:
        start = self._file, self._base() + self._offset
        return Placement(None, 1, lambda _: start, check=self.member.check if self.member else None)

    @contextmanager
    def reading(self, skipped: int = 0) -> Iterator[Fill]:
        """With no buffer of its own."""
        base, member, stop = self._base(), self.member, self._offset + self.nbytes
        position = self._offset + skipped * WIDTH[self.dtype]

        def fill(values: Array) -> None:
            nonlocal position
            cursor.read_at(base + position, data := raw_bytes(values))
            position += len(data)
            if member:
                member.saw(position - len(data), data, cursor)
                if position == stop:
                    member.reader_ended(stop)

        reach = member.reach(stop) if member else stop
        with self._file.cursor(base + position, base + reach) as cursor:
            yield fill

    def part(self, skipped: int, shape: Shape) -> "Stored":
        before = skipped * WIDTH[self.dtype]
        after = self.nbytes - before - prod(shape) * WIDTH[self.dtype]
        extent = Extent(self._file, self.extent.start + before, self.extent.stop - after)
        offset = self._offset + before
        return Stored(self.dtype, shape, self._file, offset, self._base, extent, self.member)

    def unchecked(self) -> "Stored":
        """For samples, which should not have all the rest of a member read for its CRC."""
        return Stored(self.dtype, self.shape, self._file, self._offset, self._base, self.extent)


class Scattered(Flat):
    """Row-major elements that run on from file to file, of which only one is open at a time.

    `pieces(start, stop)` gives the vectors that make up that range of the elements.
    """

    def __init__(
        self,
        dtype: str,
        shape: Shape,
        extent: Extent | None,
        pieces: Callable[[int, int], Iterator[Stored]],
        skipped: int = 0,
    ) -> None:
        super().__init__(dtype, shape, extent)
        self._pieces, self._skipped = pieces, skipped

    def blocks(self, first: int = 0) -> Iterator[Array]:
        start = self._skipped + first * self.step * self.width
        pieces, left = self._pieces(start, self._skipped + prod(self.shape)), 0
        with ExitStack() as stack:
            for _, block in self.buffers(first):
                unfilled = block.reshape(-1)
                while len(unfilled):
                    if not left:
                        stack.close()
                        piece = next(pieces)
                        fill, left = stack.enter_context(piece.reading()), piece.rows
                    count = min(left, len(unfilled))
                    fill(unfilled[:count])
                    unfilled, left = unfilled[count:], left - count
                yield block

    def part(self, skipped: int, shape: Shape) -> "Scattered":
        return Scattered(self.dtype, shape, self.extent, self._pieces, self._skipped + skipped)


class Strided(Tensor):
    """Any other view that torch can save. Rare, so read simply: a row at a time."""

    def __init__(self, storage: Stored, offset: int, shape: Shape, strides: Shape) -> None:
        super().__init__(storage.dtype, shape, storage.extent)
        self._storage, self._offset, self._member = storage.unchecked(), offset, storage.member
        self._row_shape = shape[:-1] if len(shape) > 1 else shape
        self._row_strides = strides[: len(self._row_shape)]
        self._gap = strides[-1] if len(shape) > 1 else 1

    def blocks(self, first: int = 0) -> Iterator[Array]:
        if self._member:
            self._member.check()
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
