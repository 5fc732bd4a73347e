"""GPTQ: integer codes packed along the inputs, with a scale and a zero point for each group."""

from typing import Any

from shardprep.base.dtypes import FLOATS
from shardprep.encodings.encoding import Along, Encoding, Kind
from shardprep.encodings.settings import refusal
from shardprep.encodings.stored import Found, Misfit


def read_gptq(found: Found) -> Encoding | None:
    if not found.first(".qweight"):
        return None
    target, values = found.target, found.settings.values
    form = str(values.get("checkpoint_format") or values.get("format") or "gptq").lower()
    if found.settings.method != "gptq":
        raise refusal("GPTQ or AWQ, and its config does not say which")
    if form not in ("gptq", "gptq_v2") or values.get("is_marlin_format"):
        raise refusal(f"GPTQ, repacked for {'marlin' if form == 'gptq' else form}")
    found.expect("GPTQ", ".qweight")
    if (bits := found.scheme.bits) not in (4, 8):
        raise refusal(f"GPTQ at {bits} bits")
    if found.shuffled and not found.first(".g_idx"):
        raise Misfit(".g_idx", "is missing")
    groups, lanes = found.scale_groups(copied=found.shuffled), 32 // bits
    along_inputs = Along(target.input_axis, lanes)
    members = (
        found.member("codes", ".qweight", along_inputs, target.outputs(), types=("I32",)),
        found.member("scales", ".scales", groups, target.outputs(), types=FLOATS),
        found.member("zeros", ".qzeros", groups, target.outputs(lanes), types=("I32",)),
        *found.groups(".g_idx"),
    )
    # The two differ only where a zero point is 0, which borrows from its neighbour.
    low: Any = "word" if "gptqmodel" in str(values.get("meta")) else "each"
    kind: Kind = "uint4" if bits == 4 else "uint8"
    return Encoding("GPTQ", kind, members, low_zeros=low if form == "gptq" else "")
