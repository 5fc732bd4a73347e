"""Folds the members of each quantized weight in a checkpoint into one logical tensor."""

import re
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache

import msgspec

from shardprep.base.dtypes import FLOATS
from shardprep.base.errors import ShardprepError
from shardprep.encodings.decoding import Encoded
from shardprep.encodings.encoding import Encoding, Target
from shardprep.encodings.formats import READERS
from shardprep.encodings.groups import CheckedGroups, is_shuffled
from shardprep.encodings.settings import Settings, refusal
from shardprep.encodings.stored import Found, Misfit
from shardprep.families.blueprint import Blueprint
from shardprep.geometry.axes import shape_of
from shardprep.storage.files import Extent, gather_neighbours
from shardprep.tensors.rows import reshaped
from shardprep.tensors.tensor import Tensor

_CODES = re.compile(r"(?P<stem>.+?)(?P<suffix>\.qweight|\.weight_packed|\.weight|_blocks|)")
_OTHER_MEMBERS = (
    *(".weight_scale", ".weight_scale_inv", ".scale", "_scale", "_scale_inv", "_weight_scale"),
    *(".weight_scale_2", "_weight_scale_2", "_scale_2", ".weight_global_scale", "_scales"),
    *(".scales", ".qzeros", ".g_idx", ".weight_zero_point", ".weight_g_idx"),
)
_GROUP_INDICES = (".g_idx", ".weight_g_idx")
_BITSANDBYTES = re.compile(r"\.(?:absmax|quant_map|SCB)$")
# For activations and the KV cache, which stay in floating point here, and facts that we know.
_SPARE = re.compile(
    r"(?:[._](?:input|output|activation|q|k|v|kv|prob)_(?:(?:global_)?scale(?:_ub)?|zero_point)"
    r"|\.weight_shape|\.weight_zero_point)$"
)


def spare_names(names: Iterable[str], blueprint: Blueprint, quantized: object) -> list[str]:
    """The tensors that only other engines read."""
    found = filter(_SPARE.search, names if quantized else ())
    return [name for name in found if name not in blueprint.weights]


def coded_weights(stored: Mapping[str, Tensor]) -> dict[str, tuple[str, str]]:
    """By logical name, the stem and the suffix of each tensor that may hold a weight's codes."""
    found = {}
    for name, tensor in stored.items():
        if tensor.dtype not in FLOATS and (match := _CODES.fullmatch(name)):
            stem, suffix = match.groups()
            is_index = tensor.dtype in ("I32", "I64") and suffix in ("", ".weight")
            if not is_index and (suffix or not name.endswith(_OTHER_MEMBERS)):
                found[stem + ".weight" * suffix.startswith(".")] = stem, sys.intern(suffix)
    return found


def fold(
    stored: Mapping[str, Tensor], settings: Settings, find: Callable[[str], Target | None]
) -> dict[str, Tensor]:
    """`find` gives a stored name's logical weight. What has none is left for matching to judge."""
    settings.check_computation()
    if any(map(_BITSANDBYTES.search, stored)):
        raise refusal("bitsandbytes")
    tensors, shuffled, scattered = dict(stored), None, list[Extent]()
    read = cache(_read)
    for logical, (stem, suffix) in coded_weights(stored).items():
        if (target := find(logical)) is None or len(target.shape) not in (2, 3):
            continue
        settings.check_method()
        own = {s: stored[stem + s] for s in (suffix, *_OTHER_MEMBERS) if stem + s in stored}
        if shuffled is None and (index := next(filter(None, map(own.get, _GROUP_INDICES)), None)):
            shuffled = is_shuffled(settings, index)
        facts = tuple((s, tensor.dtype, tensor.shape) for s, tensor in own.items())
        declared = bool(settings.values.get("desc_act") and settings.method == "gptq")
        try:
            encoding = read(Found(target, facts, settings, bool(shuffled or declared)))
        except Misfit as misfit:
            raise ShardprepError(
                f"{stem}{misfit.args[0]} {misfit.args[1]}. Download the checkpoint again, check "
                "its quantization_config, or use the unquantized model."
            ) from None
        members = [tensors.pop(member) for member in encoding.names(logical)]
        if logical in tensors:
            raise ShardprepError(
                f"The checkpoint holds both {logical} and {stem}{suffix}. Remove the files of the "
                "older save."
            )
        scattered += filter(None, (member.extent for member in members[1:]))
        tensors[logical] = _encoded(stem, encoding, target, members)
    gather_neighbours(scattered)
    return tensors


def _read(found: Found) -> Encoding:
    for reader in READERS:
        if encoding := reader(found):
            return msgspec.structs.replace(encoding, shape=found.target.shape)
    raise refusal(found.settings.method)


def _encoded(stem: str, encoding: Encoding, target: Target, members: list[Tensor]) -> Encoded:
    members[0] = reshaped(members[0], shape_of(encoding.members[0].follow(target.shape)))
    if (last := encoding.members[-1]).suffix in _GROUP_INDICES:
        size = encoding.members[1].per(target.input_axis) or target.shape[target.input_axis]
        members[-1] = CheckedGroups(members[-1], stem + last.suffix, size, last.role == "groups")
    return Encoded(encoding, tuple(members))
