"""A view that reorders the rows within each run of rows."""

from collections.abc import Iterator

from shardprep.base.dtypes import Array
from shardprep.tensors.rows import row_range
from shardprep.tensors.tensor import Tensor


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
