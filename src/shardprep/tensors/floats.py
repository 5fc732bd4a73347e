"""Conversions between float formats, bit for bit as torch does them.

numpy converts float16 one element at a time, several times slower than a disk. These use tables
and vectorised integer arithmetic. The arithmetic leaves a block with an infinity or a NaN to numpy.
"""

import threading
from functools import cache
from typing import Any

import numpy as np

from shardprep.base.dtypes import NUMPY, Array

_scratch = threading.local()
_ROUNDS_TO_INFINITY = 0x477FF000  # for float16, in float32 bits
_SMALLEST_NORMAL_HALF = 0x38800000


def scratch(slot: str, like: Array, dtype: str = "F32") -> Array:
    """A four-byte array that this thread reuses: a fresh one would cost its page faults."""
    buffer: Array | None = getattr(_scratch, slot, None)
    if buffer is None or buffer.size < like.size:
        buffer = np.empty(like.size, np.uint32)
        setattr(_scratch, slot, buffer)
    return buffer[: like.size].view(NUMPY[dtype]).reshape(like.shape)


def widen(block: Array, out: Array) -> None:
    """Any float to float32."""
    if block.dtype == NUMPY["BF16"]:
        np.left_shift(block.view(np.uint16), 16, out=out.view(np.uint32), dtype=np.uint32)
    elif block.dtype == NUMPY["F16"] and all_finite(block) and _keeps_subnormals():
        # Move sign, exponent and fraction into place, then correct the exponent's bias.
        bits = out.view(np.int32)
        np.left_shift(block.view(np.int16), 13, out=bits, dtype=np.int32)
        bits &= ~0x70000000
        out *= np.float32(2.0**112)
    else:
        with np.errstate(all="ignore"):
            out[...] = block


def convert(block: Array, out: Array) -> None:
    """Any float to another, ties to even. What is too large becomes an infinity."""
    with np.errstate(all="ignore"):
        if out.itemsize == 4:
            widen(block, out)
        elif block.itemsize == 2:
            look_up(_half_table(block.dtype, out.dtype), block.view(np.uint16), out.view(np.uint16))
        else:
            values = block.astype(np.float32, copy=False)  # torch rounds float64 twice too
            if out.dtype == NUMPY["BF16"] or not _narrow_to_float16(values, out):
                out[...] = values


def all_finite(block: Array) -> bool:
    if block.itemsize != 2:
        return bool(np.isfinite(block).all())
    infinity = 0x7C00 if block.dtype == NUMPY["F16"] else 0x7F80
    positive, negative = block.view(np.int16).max(), block.view(np.uint16).max()
    return bool(positive < infinity and negative < 0x8000 | infinity)


def _narrow_to_float16(values: Array, out: Array) -> bool:
    """False, with nothing done, if a result would not be finite."""
    bits, work = scratch("step", values, "U32"), scratch("narrow", values, "U32")
    np.bitwise_and(values.view(np.uint32), 0x7FFFFFFF, out=work)
    if work.max() >= _ROUNDS_TO_INFINITY:
        return False
    halves = out.view(np.uint16)
    np.right_shift(values.view(np.uint32), 16, out=halves, casting="unsafe")
    halves &= 0x8000
    # Adding 2**13 times the value's own power of two makes the hardware round it to a half's
    # precision, and leaves the half's significand in the sum's low bits.
    np.bitwise_and(work, 0x7F800000, out=bits)
    np.clip(bits, np.uint32(_SMALLEST_NORMAL_HALF), np.uint32(0x7F800000), out=bits)
    bits += 13 << 23
    np.add(work.view(np.float32), bits.view(np.float32), out=work.view(np.float32))
    bits >>= 13
    work += bits
    work -= (_SMALLEST_NORMAL_HALF + (13 << 23)) >> 13
    np.bitwise_or(halves, work, out=halves, dtype=np.uint16, casting="unsafe")
    return True


def look_up(table: Array, codes: Array, out: Array) -> None:
    """In slices, since `take` first widens all its indices to eight bytes."""
    codes, out = codes.reshape(-1), out.reshape(-1)
    for start in range(0, codes.size, 2**17):
        np.take(table, codes[start : start + 2**17], out=out[start : start + 2**17], mode="clip")


@cache
def _half_table(source: np.dtype[Any], target: np.dtype[Any]) -> Array:
    values = np.arange(2**16, dtype=np.uint16).view(source).astype(np.float32)
    return values.astype(target).view(np.uint16)


def _keeps_subnormals() -> bool:
    """False once a library in the process has told the CPU to flush them to zero."""
    return bool(np.uint32(1).view(np.float32) * np.float32(2.0**112) > 0)
