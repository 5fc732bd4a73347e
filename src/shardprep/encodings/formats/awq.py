"""AWQ's GEMM layout: four-bit codes packed along the outputs, in an order of its own."""

from shardprep.base.dtypes import FLOATS
from shardprep.encodings.encoding import Along, Encoding
from shardprep.encodings.settings import refusal
from shardprep.encodings.stored import Found, matrix_of

_LANES = (0, 4, 1, 5, 2, 6, 3, 7)


def read_awq(found: Found) -> Encoding | None:
    target, values = found.target, found.settings.values
    if found.settings.method != "awq" or not found.first(".qweight"):
        return None
    form = str(values.get("version") or values.get("format") or "gemm").lower()
    if values.get("backend") == "llm-awq":
        form = "llm-awq"
    if not form.endswith("gemm") or values.get("bits", values.get("w_bit", 4)) != 4:
        raise refusal(f"AWQ ({form}, {values.get('bits', values.get('w_bit', 4))} bits)")
    inputs = target.shape[target.input_axis]
    groups = target.inputs(found.settings.group_size(inputs, matrix_of(found, ".scales")[0]))
    along_inputs = Along(target.input_axis)
    members = (
        found.member("codes", ".qweight", along_inputs, target.outputs(8), types=("I32",)),
        found.member("scales", ".scales", groups, target.outputs(), types=FLOATS),
        found.member("zeros", ".qzeros", groups, target.outputs(8), types=("I32",)),
    )
    return Encoding("AWQ", "uint4", members, lanes=_LANES)
