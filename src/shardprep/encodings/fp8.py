"""FP8 weights times their scales, as float32."""

from collections.abc import Iterator
from math import prod

import numpy as np

from shardprep.base.dtypes import NUMPY, Array
from shardprep.base.errors import ShardprepError
from shardprep.tensors.floats import look_up
from shardprep.tensors.tensor import Tensor


class Fp8(Tensor):
    """A scale covers a tile of each matrix: all of it, one row, or a block."""

    def __init__(
        self, weight: Tensor, scales: Tensor, block: tuple[int, int] | None, name: str
    ) -> None:
        super().__init__("F32", weight.shape, weight.extent)
        self._weight, self._scales = weight, scales
        tile = _tile(weight.shape, scales.shape, block)
        if tile is None:
            raise ShardprepError(
                f"{name} has shape {list(weight.shape)}, which its scales of shape "
                f"{list(scales.shape)} do not fit. Check the block size in quantization_config."
            )
        self._tile = tile

    def blocks(self, first: int = 0) -> Iterator[Array]:
        table = np.arange(256, dtype=np.uint8).view(NUMPY[self._weight.dtype]).astype(np.float32)
        height, (tile_rows, tile_columns) = self.shape[-2], self._tile
        scales = self._scales.whole()
        if self._scales.dtype == "U8":  # a bare exponent
            scales = scales.view(NUMPY["F8_E8M0"])
        grid = (-(-height // tile_rows), -(-self.width // tile_columns))
        scales = scales.astype(np.float32).reshape(-1, *grid)
        scales = np.broadcast_to(scales, (self.rows // height, *grid))
        whole_tiles = self.width // tile_columns
        edge = whole_tiles * tile_columns
        for codes, (row, out) in zip(self._weight.blocks(first), self.buffers(first), strict=True):
            look_up(table, codes.view(np.uint8), out)
            matrix, within = np.divmod(np.arange(row, row + len(out)), height)
            factors = scales[matrix, within // tile_rows]  # [rows, tiles across]
            tiles = out[:, :edge].reshape(len(out), whole_tiles, tile_columns)
            with np.errstate(all="ignore"):
                tiles *= factors[:, :whole_tiles, None]
                out[:, edge:] *= factors[:, -1:]
            yield out


def _tile(
    shape: tuple[int, ...], scales: tuple[int, ...], block: tuple[int, int] | None
) -> tuple[int, int] | None:
    if len(shape) < 2 or 0 in shape or 0 in scales:
        return None
    *outer, rows, columns = shape
    if prod(scales) == 1:
        return rows, columns
    if scales == shape[:-1]:
        return 1, columns
    if len(scales) != len(shape) or list(scales[:-2]) != outer:
        return None
    down, across = scales[-2:]
    if block and (down, across) == (-(-rows // block[0]), -(-columns // block[1])):
        return block
    if (block and (down, across) != (rows, 1)) or rows % down or columns % across:
        return None
    return rows // down, columns // across
