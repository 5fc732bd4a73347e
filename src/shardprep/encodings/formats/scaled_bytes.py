"""Codes in the weight's own order, one or two to a byte: FP8, int8, NVFP4 and MXFP4.

A scale covers a tile of each matrix: all of it, a channel, a group or a block.
"""

from math import prod

from shardprep.base.dtypes import FLOATS
from shardprep.encodings.encoding import Along, Encoding, Kind
from shardprep.encodings.settings import refusal
from shardprep.encodings.stored import Found, Misfit, matrix_of

_KINDS: dict[str, tuple[str, Kind]] = {
    "F8_E4M3": ("FP8", "e4m3"),
    "F8_E5M2": ("FP8", "e5m2"),
    "I8": ("int8", "int8"),
}
_EXPONENTS = ("U8", "F8_E8M0")
_SCALE_TYPES = (*FLOATS, *_EXPONENTS, "F8_E4M3")
_SCALES = (".weight_scale", ".weight_scale_inv", ".scale", "_scale", "_scale_inv", "_weight_scale")
_FACTORS = (".weight_scale_2", "_weight_scale_2", "_scale_2", ".weight_global_scale")


def read_scaled_bytes(found: Found) -> Encoding | None:
    if (suffix := found.first(".weight_packed", ".weight", "")) is None:
        return None
    target, dtype = found.target, found.dtype(suffix)
    if (scale := found.first(*_SCALES)) is None:
        raise Misfit(suffix, f"is stored as {dtype}, and its scales are missing")
    axes, factor = list(map(Along, range(len(target.shape)))), found.first(*_FACTORS)
    kind: Kind
    is_halved = dtype == "I8" and found.shape(suffix) != target.shape
    if dtype == "U8" or (is_halved and found.dtype(scale) in _EXPONENTS):
        axes[target.input_axis], kind = Along(target.input_axis, 2), "e2m1"
        name = "MXFP4" if found.dtype(scale) in _EXPONENTS else "NVFP4"
        if name == "NVFP4" and not factor:
            raise Misfit(_FACTORS[-1 if suffix == ".weight_packed" else 0], "is missing")
    elif dtype in _KINDS:
        name, kind = _KINDS[dtype]
    else:
        raise refusal(f"codes of type {dtype}")
    tile = _tile(found, scale, block_scaled=kind != "e2m1")
    members = [
        found.member("codes", suffix, *axes, types=(dtype,)),
        found.member("scales", scale, *tile, types=_SCALE_TYPES),
    ]
    if factor:
        members.append(found.member("factor", factor, *_per_matrix(found, factor), types=FLOATS))
    if kind == "int8" and found.first(".weight_zero_point"):
        members.append(found.member("zeros", ".weight_zero_point", *tile, types=("I8",)))
    elif kind == "int8" and found.settings.is_asymmetric:
        raise Misfit(".weight_zero_point", "is missing")
    return Encoding(name, kind, tuple(members), divides=factor == ".weight_global_scale")


def _per_matrix(found: Found, suffix: str) -> tuple[Along | int, ...]:
    shape, stack = found.shape(suffix), found.target.axes()
    ones = (1,) * len(shape)
    return ones if prod(shape) == 1 else (*stack, *ones[len(stack) :])


def _tile(found: Found, suffix: str, block_scaled: bool) -> tuple[Along | int, ...]:
    target, shape = found.target, found.shape(suffix)
    *stack, rows, columns = target.shape
    if prod(shape) == 1 or (shape[: len(stack)] == (*stack,) and prod(shape) == prod(stack)):
        return _per_matrix(found, suffix)
    if len(shape) == len(target.shape) - 1:
        return target.axes(target.outputs())
    spaced = len(shape) == len(target.shape) + 2 and shape[-3] == shape[-1] == 1  # by ModelOpt
    down, across = (shape[-4], shape[-2]) if spaced else matrix_of(found, suffix)
    blocks = found.settings.blocks if block_scaled else []
    tiles = [b for b in blocks if (-(-rows // b[0]), -(-columns // b[1])) == (down, across)]
    is_by_channel = (down, across)[target.output_axis - len(stack)] == target.shape[
        target.output_axis
    ]
    if is_by_channel and not tiles:
        count = (down, across)[target.input_axis - len(stack)]
        size = found.settings.group_size(target.shape[target.input_axis], count)
        tiles = [(1, size) if target.output_axis < target.input_axis else (size, 1)]
    elif not (blocks or rows % down or columns % across):
        tiles = [(rows // down, columns // across)]
    if not tiles:
        raise Misfit(suffix, f"has shape {list(shape)}, which does not fit the config's block size")
    first, second = (
        Along(axis, per) if per < target.shape[axis] else 1
        for axis, per in enumerate(tiles[0], len(stack))
    )
    return target.axes(first, 1, second, 1) if spaced else target.axes(first, second)
