"""PTX that turns a word of codes into pairs of 16-bit floats, with instructions that Ampere has.

A float code's bits are moved to the sign, the low end of the exponent and the top of the fraction,
and a power of two then corrects the exponent's bias, subnormals included. An integer code becomes
the fraction of a float whose last bit is worth 1, which leaves an offset to subtract.
"""

from functools import cache
from typing import NamedTuple

_BOTH = 0x10001  # a constant times this is in both halves of a register
_AND_OR = 0xEA  # lop3's table for (a & b) | c
_FLOATS = {"e4m3": (4, 3), "e5m2": (5, 2), "e2m1": (2, 1)}  # bits of exponent and of fraction


class Decoder(NamedTuple):
    program: str  # its last operand is four bytes, and each one before it gets a pair
    offset: int  # what the results have more than the codes


@cache
def decoder(kind: str, to_bfloat16: bool) -> Decoder:
    # prmt numbers the bytes of `low` 0 to 3, and those of `high` 4 to 7.
    pairs = [(0, 4), (1, 5), (2, 6), (3, 7)] if kind in ("uint4", "e2m1") else [(0, 1), (2, 3)]
    word, offset = f"${len(pairs)}", 0
    if kind in _FLOATS:  # each code at the top of a byte
        lines = [f"shl.b32 low, {word}, {4 if kind == 'e2m1' else 0}", f"mov.b32 high, {word}"]
        steps = [_float_pair(kind, to_bfloat16, *pair) for pair in pairs]
    elif kind == "uint4":  # each at the bottom of one
        lines = [f"mov.b32 low, {word}", f"shr.u32 high, {word}, 4"]
        steps = [_nibble_pair(0x4300 if to_bfloat16 else 0x6400, *pair) for pair in pairs]
        offset = 128 if to_bfloat16 else 1024
    else:  # bfloat16 is made from signed bytes, and float16 from unsigned ones
        flip = 0 if (kind == "int8") == to_bfloat16 else 0x80
        lines = [f"xor.b32 low, {word}, {flip * 0x01010101}"]
        steps = [_byte_pair(to_bfloat16, *pair) for pair in pairs]
        offset = -flip if to_bfloat16 else 1024 + flip
    for index, step in enumerate(steps):
        lines += [*step, f"mov.b32 ${index}, a"]
    return Decoder("{ .reg .b32 low, high, a, b, c; " + "; ".join(lines) + "; }", offset)


def _float_pair(kind: str, to_bfloat16: bool, first: int, second: int) -> list[str]:
    if kind == "e5m2" and not to_bfloat16:
        return [f"prmt.b32 a, low, 0, {second << 12 | first << 4 | 0x0404}"]
    exponent, fraction = _FLOATS[kind]
    half, bias, point = ("bf16", 127, 7) if to_bfloat16 else ("f16", 15, 10)
    kept = 0x8000 | ((1 << exponent + fraction) - 1) << point - fraction
    correction = bias - (2 ** (exponent - 1) - 1)
    return [
        f"prmt.b32 a, low, high, {second * 0x1100 | first * 0x11 | 0x8080}",  # sign-extended
        f"shl.b32 a, a, {point + exponent - 7}",
        f"and.b32 a, a, {kept * _BOTH}",
        f"mov.b32 b, {(bias + correction << point) * _BOTH}",
        f"mov.b32 c, {0x8000 * _BOTH}",
        f"fma.rn.{half}x2 a, a, b, c",  # Ampere has no plain multiplication for bfloat16
    ]


def _nibble_pair(base: int, first: int, second: int) -> list[str]:
    return [
        f"prmt.b32 a, low, high, {second << 8 | first}",
        f"lop3.b32 a, a, {0xF * _BOTH}, {base * _BOTH}, {_AND_OR}",
    ]


def _byte_pair(to_bfloat16: bool, first: int, second: int) -> list[str]:
    places = second << 8 | first | 0x4040
    if not to_bfloat16:
        return [f"prmt.b32 a, low, 0x64, {places}"]
    return [  # the fraction has seven bits: (128 + those) - (128, or 256 if the eighth is set)
        f"prmt.b32 a, low, 0x43, {places}",
        f"lop3.b32 c, a, {0x80 * _BOTH}, {0xC300 * _BOTH}, {_AND_OR}",
        f"and.b32 a, a, {0xFF7F * _BOTH}",
        f"mov.b32 b, {0x3F80 * _BOTH}",
        "fma.rn.bf16x2 a, a, b, c",
    ]
