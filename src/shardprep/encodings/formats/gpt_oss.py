"""MXFP4 as gpt-oss has it: `[experts, outputs, groups, 16]` bytes, and an exponent for each 16."""

from shardprep.encodings.encoding import Along, Encoding, Member
from shardprep.encodings.stored import Found, Misfit

_TAIL = 16


def read_gpt_oss(found: Found) -> Encoding | None:
    if not found.first("_blocks"):
        return None
    found.expect("MXFP4", "_blocks")
    target = found.target
    along = target.axes(target.outputs(), Along(target.input_axis, 2 * _TAIL))
    found.member("codes", "_blocks", *along, _TAIL, types=("U8",))
    # Held with the last two axes as one, so that a cut of the inputs is a cut of columns.
    codes = Member("codes", "_blocks", "U8", (*along[:-1], Along(target.input_axis, 2)))
    if target.shape[target.input_axis] % (2 * _TAIL):
        raise Misfit("_blocks", "holds more inputs than its weight has")
    scales = found.member("scales", "_scales", *along, types=("U8", "F8_E8M0"))
    return Encoding("MXFP4", "e2m1", (codes, scales), tail=_TAIL)
