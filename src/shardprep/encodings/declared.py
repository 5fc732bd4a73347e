"""The encoding that a scheme's own tool would write, for a model whose weights are not at hand."""

from functools import lru_cache

from shardprep.encodings.encoding import Along, Encoding, Kind, Member, Target
from shardprep.encodings.schemes import WHOLE, Scheme


@lru_cache(maxsize=256)
def declared_encoding(scheme: Scheme, target: Target, has_suffix: bool) -> Encoding:
    """It has the members' names, types and shapes, and is never decoded."""
    (rows, columns), lanes = scheme.tile, 32 // scheme.bits
    groups = target.inputs(columns, copied=bool(scheme.act_order)) if columns else 1
    inputs, words = Along(target.input_axis), Along(target.input_axis, lanes)
    index = Member("groups" if scheme.act_order else "spare", ".g_idx", "I32", (inputs,))
    kind: Kind = "uint4" if scheme.bits == 4 else "uint8"
    if scheme.name in ("GPTQ", "AWQ"):
        codes = (words, target.outputs()) if scheme.name == "GPTQ" else (inputs, target.outputs(8))
        members = [
            Member("codes", ".qweight", "I32", target.axes(*codes)),
            Member("scales", ".scales", scheme.scale_type, target.axes(groups, target.outputs())),
            Member("zeros", ".qzeros", "I32", target.axes(groups, target.outputs(lanes))),
            *[index] * (scheme.name == "GPTQ"),
        ]
        return Encoding(scheme.name, kind, tuple(members), target.shape)
    stem, dtype = ".weight" * has_suffix, "F8_E4M3" if scheme.name == "FP8" else "U8"
    codes = target.outputs(), Along(target.input_axis, 8 // scheme.bits)
    outputs = target.outputs(rows) if rows and rows < target.shape[target.output_axis] else 1
    scales = target.axes() if scheme.tile == WHOLE else target.axes(outputs, groups)
    members = [
        Member("codes", stem, dtype, target.axes(*codes)),
        Member("scales", stem + scheme.scales, scheme.scale_type, scales),
    ]
    if scheme.symmetric is False:
        zeros = target.axes(target.outputs(lanes), groups)
        members.append(Member("zeros", f"{stem}_zero_point", "I32", zeros))
    return Encoding(
        scheme.name, kind, tuple(members), target.shape, inverse_scales=scheme.inverse_scales
    )
