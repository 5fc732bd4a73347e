"""compressed-tensors' `pack-quantized` (w4a16, w8a16): offset codes packed along the inputs."""

from math import prod

from shardprep.base.dtypes import FLOATS
from shardprep.encodings.encoding import Along, Encoding
from shardprep.encodings.settings import refusal
from shardprep.encodings.stored import Found, Misfit, matrix_of

_CODES, _SCALES, _ZEROS = ".weight_packed", ".weight_scale", ".weight_zero_point"


def read_packed_integers(found: Found) -> Encoding | None:
    if not found.first(_CODES) or found.dtype(_CODES) != "I32":
        return None
    target, schemes = found.target, [group["weights"] for group in found.settings.groups]
    inputs, (_, words) = target.shape[target.input_axis], matrix_of(found, _CODES)
    widths = [scheme.get("num_bits") for scheme in schemes] or [4, 8]
    fitting = (bits for bits in widths if type(bits) is int and -(-inputs * bits // 32) == words)
    if (bits := next(fitting, widths[0])) not in (4, 8):
        raise refusal(f"compressed-tensors at {bits} bits")
    lanes, zero, zeros = 32 // bits, 2 ** (bits - 1), []
    if prod(shape := found.shape(_SCALES)) == 1:
        axes: tuple[Along | int, ...] = shape
    else:
        size = found.settings.group_size(inputs, matrix_of(found, _SCALES)[1])
        shuffled = found.shuffled and bool(found.first(".weight_g_idx"))
        axes = target.axes(target.outputs(), target.inputs(size, copied=shuffled))
    if not found.first(_ZEROS):
        if found.settings.is_asymmetric:
            raise Misfit(_ZEROS, "is missing")
    elif found.dtype(_ZEROS) == "I32":  # packed along the outputs, and offset like the codes
        packed = target.axes(target.outputs(lanes), axes[-1])
        zero, zeros = 0, [found.member("zeros", _ZEROS, *packed, types=("I32",))]
    else:
        zeros = [found.member("zeros", _ZEROS, *axes, types=("I8",))]
    along = target.axes(target.outputs(), Along(target.input_axis, lanes))
    members = (
        found.member("codes", _CODES, *along, types=("I32",)),
        found.member("scales", _SCALES, *axes, types=FLOATS),
        *zeros,
        *found.groups(".weight_g_idx"),
    )
    return Encoding(f"int{bits}", "uint4" if bits == 4 else "uint8", members, zero=zero)
