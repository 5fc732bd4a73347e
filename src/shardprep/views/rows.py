"""Views that pick or join whole rows."""

from collections.abc import Iterator, Sequence

from shardprep.dtypes import Array
from shardprep.source.stored import Stored
from shardprep.tensor import RowReader, Tensor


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
    if isinstance(source, Stored):
        return source.part(start * source.width, (count, source.width))
    return _RowRange(source, start, count)


class Joined(Tensor):
    """Matrices of one width, or vectors, one after another."""

    def __init__(self, sources: Sequence[Tensor]) -> None:
        shape = (sum(source.rows for source in sources), *sources[0].shape[1:])
        super().__init__(sources[0].dtype, shape, sources[0].extent)
        self._sources = sources

    def blocks(self, first: int = 0) -> Iterator[Array]:
        readers, base = [], 0
        for source in self._sources:
            if (skipped := max(0, first * self.step - base)) < source.rows:
                readers.append((base, base + source.rows, RowReader(source, skipped)))
            base += source.rows
        for row, block in self.buffers(first):
            for start, stop, reader in readers:
                reader.fill(block[max(0, start - row) : max(0, stop - row)])
            yield block
