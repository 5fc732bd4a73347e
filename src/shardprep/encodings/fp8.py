"""FP8 codes with a scale for each tile."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from shardprep.base.dtypes import NUMPY, Array
from shardprep.base.errors import ShardprepError
from shardprep.encodings.encoding import Encoded, Encoding, Members, unscaled
from shardprep.storage.files import gather_neighbours
from shardprep.tensors.floats import look_up
from shardprep.tensors.tensor import Tensor


@dataclass(frozen=True)
class Fp8(Encoding):
    tile: tuple[int, int]  # what one scale covers of each matrix: all of it, one row, or a block
    name = "FP8"

    def decode(self, members: Members) -> Tensor:
        return _Scaled(members[""], members["_scale"], self.tile)


def fold_fp8(tensors: dict[str, Tensor], settings: Mapping[str, Any]) -> None:
    block, scattered = _block_size(settings), []
    for name in [name for name, t in tensors.items() if t.dtype.startswith(("F8_E4", "F8_E5"))]:
        found = [n for n in (f"{name}_scale_inv", f"{name}_scale") if n in tensors]
        if len(found) != 1:
            raise unscaled(name)
        codes, scales = tensors[name], tensors.pop(found[0])
        if (tile := _tile(codes.shape, scales.shape, block)) is None:
            raise ShardprepError(
                f"{name} has shape {list(codes.shape)}, which its scales of shape "
                f"{list(scales.shape)} do not fit. Check the block size in quantization_config."
            )
        tensors[name] = Encoded(Fp8(tile), {"": codes, "_scale": scales})
        scattered += [scales.extent] if scales.extent else []
    gather_neighbours(scattered)


class _Scaled(Tensor):
    def __init__(self, weight: Tensor, scales: Tensor, tile: tuple[int, int]) -> None:
        super().__init__("F32", weight.shape, weight.extent)
        self._weight, self._scales, self._tile = weight, scales, tile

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


def _block_size(settings: Mapping[str, Any]) -> tuple[int, int] | None:
    candidates = [settings.get("weight_block_size")]
    groups = settings.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        match group:
            case {"weights": {"block_structure": size}}:
                candidates.append(size)
    for size in candidates:
        match size:
            case [int(rows), int(columns)] if 0 < rows < 2**31 and 0 < columns < 2**31:
                return rows, columns
    return None
