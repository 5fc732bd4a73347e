"""MXFP4, as gpt-oss stores it. bfloat16 holds its values exactly."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np

from shardprep.base.dtypes import NUMPY, Array
from shardprep.encodings.encoding import Encoded, Encoding, Members, unscaled
from shardprep.tensors.floats import look_up
from shardprep.tensors.stored import Stored
from shardprep.tensors.tensor import RowReader, Tensor
from shardprep.tensors.transposed import Transposed

GROUP_BYTES = 16  # 32 four-bit values, low nibble first, share one power-of-two scale
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@cache
def _value_pairs() -> Array:
    """Indexed by `scale << 8 | byte`: the byte's two values, packed in 32 bits."""
    values = np.array([*_MAGNITUDES, *(-value for value in _MAGNITUDES)])
    byte = np.arange(256)
    pairs = np.stack([values[byte & 15], values[byte >> 4]], axis=-1)
    with np.errstate(over="ignore"):
        scaled = np.ldexp(pairs, (byte - 127)[:, None, None]).astype(np.float32)
    return np.ravel(scaled.astype(NUMPY["BF16"]).view(np.uint32))


class Mxfp4(Encoding):
    name = "MXFP4"

    def decode(self, members: Members) -> Tensor:
        packed = members["_blocks"]
        assert isinstance(packed, Stored)
        return Transposed(_Unpacked(packed, members["_scales"]))


def fold_mxfp4(tensors: dict[str, Tensor], settings: Mapping[str, Any]) -> None:
    for name in [n for n, t in tensors.items() if n.endswith("_blocks") and t.dtype == "U8"]:
        stem = name.removesuffix("_blocks")
        packed, scales = tensors.pop(name), tensors.pop(f"{stem}_scales", None)
        if not (isinstance(packed, Stored) and scales and scales.dtype == "U8"):
            raise unscaled(name)
        if len(scales.shape) < 2 or packed.shape != (*scales.shape, GROUP_BYTES):
            raise unscaled(name)
        tensors[stem] = Encoded(Mxfp4(), {"_blocks": packed, "_scales": scales})


class _Unpacked(Tensor):
    """From `[..., groups, 16]` bytes and `[..., groups]` scales to `[..., 32 * groups]`."""

    def __init__(self, packed: Stored, scales: Tensor) -> None:
        *outer, groups = scales.shape
        super().__init__("BF16", (*outer, 2 * GROUP_BYTES * groups), packed.extent)
        self._packed, self._scales = packed.part(0, (self.rows, GROUP_BYTES * groups)), scales

    def blocks(self, first: int = 0) -> Iterator[Array]:
        readers = [RowReader(source, first * self.step) for source in (self._packed, self._scales)]
        packed = np.empty((self.step, self._packed.width), np.uint8)
        scales = np.empty((self.step, self._scales.width), np.uint8)
        for _, out in self.buffers(first):
            count = len(out)
            readers[0].fill(packed[:count])
            readers[1].fill(scales[:count])
            high = scales[:count, :, None].astype(np.uint16) << 8
            codes = high | packed[:count].reshape(count, -1, GROUP_BYTES)
            look_up(_value_pairs(), codes, out.view(np.uint32))
            yield out
