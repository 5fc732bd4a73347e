"""AWQ's GEMM layout: four-bit codes packed along the outputs, in an order of its own."""

from shardprep.base.dtypes import FLOATS
from shardprep.encodings.encoding import Along, Encoding
from shardprep.encodings.settings import refusal
from shardprep.encodings.stored import Found

_LANES = (0, 4, 1, 5, 2, 6, 3, 7)


def read_awq(found: Found) -> Encoding | None:
    target, values = found.target, found.settings.values
    if found.settings.method != "awq" or not found.first(".qweight"):
        return None
    forms = [
        str(values.get(k) or "gemm").lower() for k in ("version", "format", "checkpoint_format")
    ]
    forms += ["llm-awq"] * (values.get("backend") == "llm-awq")
    others = [form for form in forms if not form.endswith("gemm")]
    found.expect("AWQ", ".qweight")
    if others or found.scheme.bits != 4:
        raise refusal(f"AWQ ({next(iter(others), 'gemm')}, {found.scheme.bits} bits)")
    groups = found.scale_groups()
    along_inputs = Along(target.input_axis)
    members = (
        found.member("codes", ".qweight", along_inputs, target.outputs(8), types=("I32",)),
        found.member("scales", ".scales", groups, target.outputs(), types=FLOATS),
        found.member("zeros", ".qzeros", groups, target.outputs(8), types=("I32",)),
    )
    return Encoding("AWQ", "uint4", members, lanes=_LANES)
