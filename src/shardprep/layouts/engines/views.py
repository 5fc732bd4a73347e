"""The lazy tensors that only these layouts need."""

from collections.abc import Iterator, Sequence

import numpy as np

from shardprep.base.dtypes import NUMPY, Array, as_bits
from shardprep.geometry.cuts import Shape
from shardprep.storage.files import start_of
from shardprep.tensors.tensor import RowReader, Tensor


class Constant(Tensor):
    def __init__(
        self, value: float, dtype: str, shape: Shape, beside: Tensor | None = None
    ) -> None:
        super().__init__(dtype, shape, start_of(beside.extent) if beside else None)
        self._value = value

    def blocks(self, first: int = 0) -> Iterator[Array]:
        for _, block in self.buffers(first):
            block[...] = self._value
            yield block


class GroupsInOrder(Tensor):
    """GPTQ's `g_idx` without act-order."""

    def __init__(self, dtype: str, inputs: int, group_size: int, beside: Tensor) -> None:
        super().__init__(dtype, (inputs,), start_of(beside.extent))
        self._group_size = group_size

    def blocks(self, first: int = 0) -> Iterator[Array]:
        for row, block in self.buffers(first):
            block[:, 0] = np.arange(row, row + len(block)) // self._group_size
            yield block


class Guarded(Tensor):
    """First reads a tensor that is not stored, and that checks itself as it is read."""

    def __init__(self, source: Tensor, guard: Tensor) -> None:
        super().__init__(source.dtype, source.shape, source.extent)
        self._source, self._guard = source, guard

    def blocks(self, first: int = 0) -> Iterator[Array]:
        self._guard.whole()
        return self._source.blocks(first)


class SideBySide(Tensor):
    """Matrices of one height."""

    def __init__(self, sources: Sequence[Tensor]) -> None:
        shape = sources[0].rows, sum(source.width for source in sources)
        super().__init__(sources[0].dtype, shape, sources[0].extent)
        self._sources = sources

    def blocks(self, first: int = 0) -> Iterator[Array]:
        readers = [RowReader(source, first * self.step) for source in self._sources]
        bounds = np.cumsum([source.width for source in self._sources[:-1]])
        for _, block in self.buffers(first):
            for reader, columns in zip(readers, np.hsplit(block, bounds), strict=True):
                reader.fill(columns)
            yield block


class Columns(Tensor):
    def __init__(self, source: Tensor, start: int, count: int) -> None:
        super().__init__(source.dtype, (source.rows, count), source.extent)
        self._source, self._columns = source, slice(start, start + count)

    def blocks(self, first: int = 0) -> Iterator[Array]:
        source = self._source
        reader = RowReader(source, first * self.step)
        whole = np.empty((min(source.step, self.rows), source.width), NUMPY[self.dtype])
        for _, block in self.buffers(first):
            for start in range(0, len(block), len(whole)):
                rows = whole[: len(block) - start]
                reader.fill(rows)
                as_bits(block)[start : start + len(rows)] = as_bits(rows)[:, self._columns]
            yield block
