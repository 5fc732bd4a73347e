"""A weight with a low-rank update added, as float32."""

from collections.abc import Iterator

import numpy as np

from shardprep.base.dtypes import Array
from shardprep.tensors.floats import scratch, widen
from shardprep.tensors.tensor import Tensor


class WithLora(Tensor):
    """`weight + scaling * up @ down`, or the update's transpose for an `[in, out]` weight."""

    def __init__(
        self, weight: Tensor, down: Tensor, up: Tensor, scaling: float, transposed: bool
    ) -> None:
        super().__init__("F32", weight.shape, weight.extent)
        self._weight, self._down, self._up = weight, down, up
        self._scaling, self._transposed = np.float32(scaling), transposed

    def blocks(self, first: int = 0) -> Iterator[Array]:
        down, up = (factor.whole().astype(np.float32) for factor in (self._down, self._up))
        left, right = (down.T, up.T) if self._transposed else (up, down)
        for block, (row, out) in zip(self._weight.blocks(first), self.buffers(first), strict=True):
            update = scratch("lora", block)
            np.matmul(left[row : row + len(block)], right, out=update)
            update *= self._scaling
            widen(block, out)
            out += update
            yield out
