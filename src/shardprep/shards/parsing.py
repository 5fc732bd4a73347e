"""Reads a manifest, and checks what its schema can't: that its fields fit each other."""

from itertools import groupby

import msgspec

from shardprep.base import limits
from shardprep.base.dtypes import CODES, WIDTH
from shardprep.base.errors import ShardprepError
from shardprep.base.file_names import JOURNAL, MANIFEST
from shardprep.base.json_files import parse_object
from shardprep.base.version import VERSION
from shardprep.encodings.quantizing import QUANTIZERS
from shardprep.geometry.cuts import Cut, Shape, is_shape
from shardprep.geometry.plan import Entry, Plan
from shardprep.shards.history import LICENCE_KEYS, History, MergedAdapter, Step
from shardprep.shards.manifest import FORMAT, FileRecord, Manifest, is_sealed
from shardprep.shards.old_formats import layout_of, steps_of
from shardprep.shards.schema import CutFields, ManifestFields
from shardprep.shards.side_files import is_pipeline_file, is_side_file
from shardprep.storage.files import damaged
from shardprep.storage.location import Location, Origin, is_inside


def read_manifest(location: Location) -> Manifest:
    if location.has(MANIFEST):
        data = location.read(MANIFEST, limits.JSON_BYTES)
        return parse_manifest(data, f"{location.label}/{MANIFEST}")
    if location.has(JOURNAL):
        cure = "Its split is unfinished: run the same command again to resume."
    elif any(name.startswith(("rank-", "model-rank-", "model-tp")) for name in location.names()):
        cure = "It is incomplete: finish the copy or push that made it."
    else:
        cure = location.missing_advice or "Make a shard folder first, with `shardprep split`."
    raise ShardprepError(f"{location.label} has no {MANIFEST}. {cure}")


def parse_manifest(data: bytes, where: str) -> Manifest:
    fields = parse_object(data, where)
    if isinstance(version := fields.get("format"), int) and version > FORMAT:
        raise ShardprepError(
            f"{where} is in format {version}, and shardprep {VERSION} reads up to format "
            f"{FORMAT}. Upgrade shardprep."
        )
    if not is_sealed(data):
        raise damaged(where, "it fails its own checksum")
    try:
        return _manifest(msgspec.convert(fields, ManifestFields))
    except (msgspec.ValidationError, ValueError, LookupError) as error:
        raise damaged(where, f"it breaks the format ({error!s:.100})") from None


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(what)


def _manifest(fields: ManifestFields) -> Manifest:
    manifest = Manifest(
        _plan(fields),
        layout_of(fields),
        CODES[fields.dtype],
        fields.quantize,
        fields.tied,
        {name: group.encoding for group in fields.encodings for name in group.weights},
        _history(fields),
        fields.config,
        fields.compressed,
        fields.format,
        tuple(tensor.checksum for tensor in fields.tensors.values()),
        {name: FileRecord(*record) for name, record in fields.files.items()},
        fields.recipe,
    )
    _require(fields.tp * len(manifest.plan.parts) < len(fields.files), "too few files")
    _require(manifest.layout.has_hashes or not fields.compressed, "compressed")
    _require(manifest.own_files <= fields.files.keys(), "a file is not listed")
    for name in fields.files.keys() - manifest.own_files:
        known = is_inside(name) and (is_side_file(name) or is_pipeline_file(name))
        _require(known, f"the file name {name!r}")
    _require(
        all(
            source in fields.tensors or source in manifest.encodings
            for source in fields.tied.values()
        ),
        "tied",
    )
    encodings = manifest.encodings
    _require(all(group.encoding.is_sound() for group in fields.encodings), "an encoding")
    stored = manifest.layout.stored_shapes(manifest.plan, encodings) if encodings else {}
    for group in fields.encodings:
        expected = [(m.dtype, m.follow(group.encoding.shape)) for m in group.encoding.members]
        for name in group.weights:
            _require([stored[member] for member in group.encoding.names(name)] == expected, name)
    quantizers = {fields.quantize, *(step.quantize for step in manifest.history.steps)}
    _require(quantizers <= {None, *QUANTIZERS}, "quantize")
    return manifest


def _history(fields: ManifestFields) -> History:
    _require(fields.licence.keys() <= {*LICENCE_KEYS}, "licence")
    origin = Origin(fields.source.name, fields.source.commit)
    history = History(origin, fields.licence, carried_lost=fields.carried_lost)
    for step in steps_of(fields):
        dtype = step.dtype and CODES[step.dtype]
        adapters = tuple(MergedAdapter(one.name, one.commit, one.checksum) for one in step.adapters)
        history = history.then(Step(dtype, step.quantize, adapters))
    return history


def _plan(fields: ManifestFields) -> Plan:
    cuts, entries = [_cut(cut, fields.tp) for cut in fields.cuts], []
    for name, tensor in fields.tensors.items():
        cut = None if tensor.cut is None else cuts[tensor.cut]
        entries.append(Entry(name, tensor.dtype, tensor.shape, cut))
    for dtype, shape, cut in {entry[1:] for entry in entries}:
        _require(dtype in WIDTH and is_shape(shape), "a tensor's type or shape")
        _require(cut is None or _covers(cut, shape), "a cut does not cover its tensor")
    parts: list[range] = []
    for part, tensors in groupby(tensor.part for tensor in fields.tensors.values()):
        _require(part == len(parts), "parts out of order")
        start = parts[-1].stop if parts else 0
        parts.append(range(start, start + sum(1 for _ in tensors)))
    _require(fields.carried_parts < len(parts), "carried_parts")
    return Plan(fields.tp, tuple(entries), tuple(parts), fields.carried_parts)


def _cut(fields: CutFields, tp: int) -> Cut:
    bounds = [[bound for span in rank for bound in span] for rank in fields.ranges]
    _require(len(bounds) == tp and all(rank == sorted(rank) for rank in bounds), "cut")
    return Cut(fields.axis, fields.ranges)


def _covers(cut: Cut, shape: Shape) -> bool:
    end = 0
    for start, stop in sorted(span for rank in cut.ranges for span in rank):
        if start > end:
            return False
        end = max(end, stop)
    return end == shape[cut.axis]
