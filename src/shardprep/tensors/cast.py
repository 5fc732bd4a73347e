"""A tensor in another float type."""

from collections.abc import Iterator

import numpy as np

from shardprep.base.dtypes import NAMES, Array
from shardprep.base.errors import ShardprepError
from shardprep.tensors.floats import all_finite, convert
from shardprep.tensors.tensor import Tensor


class Cast(Tensor):
    def __init__(self, source: Tensor, dtype: str, name: str) -> None:
        super().__init__(dtype, source.shape, source.extent)
        self.source, self._name = source, name

    def blocks(self, first: int = 0) -> Iterator[Array]:
        for block, (_, out) in zip(self.source.blocks(first), self.buffers(first), strict=True):
            convert(block, out)
            if out.itemsize <= block.itemsize and not all_finite(out):  # widening can't overflow
                self._check_range(block, out)
            yield out

    def _check_range(self, block: Array, out: Array) -> None:
        with np.errstate(all="ignore"):
            lost = block[np.isinf(out) & np.isfinite(block)]
        if lost.size:
            raise overflow(self._name, self.dtype, f"{float(lost[0]):g}")


def overflow(name: str, dtype: str, value: str = "a value") -> ShardprepError:
    return ShardprepError(
        f"{name} holds {value}, which is too large for {NAMES[dtype]}. "
        f"Use {'bfloat16' if dtype == 'F16' else 'a wider dtype'} instead."
    )


def cast(tensor: Tensor, dtype: str, name: str) -> Tensor:
    return tensor if tensor.dtype == dtype else Cast(tensor, dtype, name)
