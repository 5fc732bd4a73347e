"""Conversions between float formats, bit for bit as torch does them.

numpy converts half precision one element at a time, several times slower than a disk. These use
vectorised integer arithmetic, and leave blocks that hold an infinity or a NaN to numpy.
"""

import threading

import numpy as np

from shardprep.dtypes import NUMPY, Array

_scratch = threading.local()
_ROUNDS_TO_INFINITY = {"F16": 0x477FF000, "BF16": 0x7F7F8000}  # float32 bits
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
    elif block.dtype == NUMPY["F16"] and _all_finite_halves(block) and _keeps_subnormals():
        # Move sign, exponent and fraction into place, then correct the exponent's bias.
        bits = out.view(np.int32)
        np.left_shift(block.view(np.int16), 13, out=bits, dtype=np.int32)
        bits &= ~0x70000000
        out *= np.float32(2.0**112)
    else:
        with np.errstate(all="ignore"):
            out[...] = block


def narrow(values: Array, dtype: str, out: Array) -> bool:
    """float32 to F16 or BF16, ties to even. Destroys `values`. False if any is not finite."""
    bits, work = values.view(np.uint32), scratch("narrow", values, "U32")
    np.bitwise_and(bits, 0x7FFFFFFF, out=work)
    if work.max() >= _ROUNDS_TO_INFINITY[dtype]:
        return False
    halves = out.view(np.uint16)
    if dtype == "BF16":
        np.right_shift(bits, 16, out=work)
        work &= 1
        work += 0x7FFF
        work += bits
        np.right_shift(work, 16, out=halves, casting="unsafe")
        return True
    np.right_shift(bits, 16, out=halves, casting="unsafe")
    halves &= 0x8000
    # Adding 2**13 times the value's own power of two makes the hardware round it to a half's
    # precision, and leaves the half's significand in the sum's low bits.
    np.bitwise_and(work, 0x7F800000, out=bits)
    np.clip(bits, np.uint32(_SMALLEST_NORMAL_HALF), np.uint32(0x7F800000), out=bits)
    bits += 13 << 23
    np.add(work.view(np.float32), values, out=work.view(np.float32))
    bits >>= 13
    work += bits
    work -= (_SMALLEST_NORMAL_HALF + (13 << 23)) >> 13
    np.bitwise_or(halves, work, out=halves, dtype=np.uint16, casting="unsafe")
    return True


def _all_finite_halves(block: Array) -> bool:
    return bool(block.view(np.int16).max() < 0x7C00 and block.view(np.uint16).max() < 0xFC00)


def _keeps_subnormals() -> bool:
    """False once a library in the process has told the CPU to flush them to zero."""
    return bool(np.uint32(1).view(np.float32) * np.float32(2.0**112) > 0)
