"""The decay tables of MiniMax's lightning attention, which follow from its config."""

from collections.abc import Iterator

import numpy as np

from shardprep.base.dtypes import Array
from shardprep.geometry.cuts import Shape
from shardprep.tensors.tensor import Tensor


class _Table(Tensor):
    """exp(-slope * distance) for each head, or 0 where the distance is negative."""

    def __init__(self, shape: Shape, slopes: Array, rows: Array, columns: Array) -> None:
        super().__init__("F32", shape, None)
        self._slopes, self._rows, self._columns = slopes, rows, columns

    def blocks(self, first: int = 0) -> Iterator[Array]:
        for start, block in self.buffers(first):
            head, row = np.divmod(np.arange(start, start + len(block)), len(self._rows))
            distance = self._rows[row, None] - self._columns
            block[...] = np.exp(-self._slopes[head, None] * abs(distance)) * (distance >= 0)
            yield block


class _Slopes(Tensor):
    def __init__(self, slopes: Array) -> None:
        super().__init__("F32", (len(slopes), 1, 1), None)
        self._slopes = slopes

    def blocks(self, first: int = 0) -> Iterator[Array]:
        for start, block in self.buffers(first):
            block[...] = self._slopes[start : start + len(block), None]
            yield block


def decay_tables(heads: int, size: int, depth: float) -> dict[str, Tensor]:
    """For blocks of `size` tokens, by the name of the module's buffer."""
    slopes = 2 ** (-8 * np.arange(1, heads + 1) / heads) * (1 - depth + 1e-5)
    places, start = np.arange(1, size + 1), np.zeros(1)
    return {
        "slope_rate": _Slopes(slopes),
        "query_decay": _Table((heads, size, 1), slopes, places, start),
        "key_decay": _Table((heads, size, 1), slopes, size - places, start),
        "diagonal_decay": _Table((1, heads, size, size), slopes, places, places),
    }
