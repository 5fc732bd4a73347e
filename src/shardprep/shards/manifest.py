"""shardprep.json: written last, so a folder that has one is whole."""

import json
import re
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from shardprep.base import limits
from shardprep.base.checksums import file_checksum
from shardprep.base.dtypes import CODES, FLOATS, NAMES
from shardprep.base.errors import ShardprepError
from shardprep.base.json_files import is_count, parse_object
from shardprep.base.version import VERSION
from shardprep.checkpoints.licence import LICENCE_KEYS
from shardprep.geometry.cuts import Cut, Shape
from shardprep.geometry.plan import Entry, Plan
from shardprep.layouts import SHARD_LAYOUTS
from shardprep.layouts.deepspeed import DEEPSPEED_JSON
from shardprep.layouts.layout import PartFile, ShardLayout
from shardprep.shards.side_files import is_format_1_file, is_pipeline_file
from shardprep.storage.files import damaged
from shardprep.storage.location import Origin, Repository, is_inside
from shardprep.tensors.stored import is_shape

FORMAT = 2  # the highest that this release reads
MANIFEST = "shardprep.json"
JOURNAL = "shardprep.journal"

_SEAL = b'"checksum": "'


class FileRecord(NamedTuple):
    size: int
    checksum: str  # a safetensors part's digest, or else a hash of the whole file


class Step(NamedTuple):
    """The options of one split that change values. Each reshard may add a step."""

    dtype: str | None = None
    quantize: str | None = None
    adapters: tuple[Origin, ...] = ()

    def to_fields(self) -> dict[str, Any]:
        dtype, adapters = self.dtype and NAMES[self.dtype], list(map(vars, self.adapters))
        return {"dtype": dtype, "quantize": self.quantize, "adapters": adapters}


@dataclass(frozen=True)
class Manifest:
    plan: Plan
    layout: ShardLayout
    checksums: tuple[str, ...]  # by entry
    files: dict[str, FileRecord]
    origin: Origin
    licence: dict[str, str]
    steps: tuple[Step, ...]  # from the origin's values to these
    dtype: str
    quantize: str | None
    tied: dict[str, str]
    recipe: str  # a hash of the source's state and the options

    @property
    def side_files(self) -> list[str]:
        parts = set(self.layout.file_names(self.plan))
        return [name for name in self.files if name not in parts]

    def part_files(self, rank: int) -> list[PartFile]:
        return [self.layout.part_file(self.plan, rank, i) for i in range(len(self.plan.parts))]

    @property
    def adapters(self) -> list[Origin]:
        return [adapter for step in self.steps for adapter in step.adapters]

    @property
    def format(self) -> int:
        """The lowest that can hold this folder, so that older releases read all that they can."""
        others = set(self.side_files) - {"config.json", DEEPSPEED_JSON}
        return 1 if all(map(is_format_1_file, others)) and len(self.adapters) < 2 else 2

    def to_bytes(self) -> bytes:
        plan = self.plan
        cuts = {cut: i for i, cut in enumerate(dict.fromkeys(e.cut for e in plan.entries if e.cut))}
        tensors = {}
        for part, indices in enumerate(plan.parts):
            for index in indices:
                name, dtype, shape, cut = plan.entries[index]
                tensors[name] = [dtype, shape, cut and cuts[cut], part, self.checksums[index]]
        adapters = list(map(vars, self.adapters))
        fields = {
            "format": self.format,
            "written_by": f"shardprep {VERSION}",
            "layout": self.layout.name,
            "tp": plan.tp,
            "dtype": NAMES[self.dtype],
            "cast": any(step.dtype for step in self.steps),
            "quantize": self.quantize,
            "source": vars(self.origin),
            "licence": self.licence,
            "adapter": adapters[0] if len(adapters) == 1 else adapters or None,
            "steps": [step.to_fields() for step in self.steps],
            "recipe": self.recipe,
            "tied": self.tied,
            "files": self.files,
            "cuts": [vars(cut) for cut in cuts],
            "tensors": tensors,
        }
        lines = (f"{json.dumps(key)}: {_one_per_line(value)},\n" for key, value in fields.items())
        return seal(("{\n" + "".join(lines)).encode())


def seal(body: bytes) -> bytes:
    """The last field is a checksum of every byte before it."""
    return body + _SEAL + file_checksum(body).encode() + b'"\n}\n'


def _one_per_line(value: Any) -> str:
    if value and isinstance(value, dict):
        lines = (f"  {json.dumps(key)}: {json.dumps(item)}" for key, item in value.items())
        return "{\n" + ",\n".join(lines) + "\n}"
    if value and isinstance(value, list):
        return "[\n" + ",\n".join(f"  {json.dumps(item)}" for item in value) + "\n]"
    return json.dumps(value)


def read_manifest(repository: Repository) -> Manifest:
    if repository.has(MANIFEST):
        data = repository.read(MANIFEST, limits.JSON_BYTES)
        return parse_manifest(data, f"{repository.label}/{MANIFEST}")
    if repository.has(JOURNAL):
        cure = "Its split is unfinished: run the same command again to resume."
    elif any(name.startswith("rank-") for name in repository.names()):
        cure = "It is incomplete: finish the copy or push that made it."
    else:
        cure = "Make a shard folder first, with `shardprep split`."
    raise ShardprepError(
        f"{repository.label} has no {MANIFEST}. {repository.missing_advice or cure}"
    )


def parse_manifest(data: bytes, where: str) -> Manifest:
    fields = parse_object(data, where)
    if isinstance(version := fields.get("format"), int) and version > FORMAT:
        raise ShardprepError(
            f"{where} is in format {version}, and shardprep {VERSION} reads up to format "
            f"{FORMAT}. Upgrade shardprep."
        )
    if seal(data[: data.rfind(_SEAL)]) != data:
        raise damaged(where, "it fails its own checksum")
    try:
        return _from_fields(fields)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise damaged(where, f"it breaks the format ({error!s:.100})") from None


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(what)


def _is_hex(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch("[0-9a-f]{16,64}", value) is not None


def _from_fields(fields: dict[str, Any]) -> Manifest:
    _require(fields["format"] in range(1, FORMAT + 1), "format")
    plan, layout = _plan(fields), SHARD_LAYOUTS[fields["layout"]]
    files = {name: FileRecord(*record) for name, record in fields["files"].items()}
    _require(
        all(is_count(size) and _is_hex(checksum) for size, checksum in files.values()), "files"
    )
    _require(plan.tp * len(plan.parts) < len(files), "too few files")
    required = {*layout.file_names(plan), "config.json", *layout.extra_files(plan)}
    _require(required <= files.keys(), "a file is not listed")
    for name in files.keys() - required:
        known = is_inside(name) and (is_format_1_file(name) or is_pipeline_file(name))
        _require(known, f"the file name {name!r}")
    checksums = tuple(line[4] for line in fields["tensors"].values())
    _require(all(map(_is_hex, checksums)) and _is_hex(fields["recipe"]), "checksums")
    tied, licence = fields["tied"], fields["licence"]
    _require(all(source in fields["tensors"] for source in tied.values()), "tied")
    _require(all(k in LICENCE_KEYS and isinstance(v, str) for k, v in licence.items()), "licence")
    _require(fields["quantize"] in (None, "int8"), "quantize")
    return Manifest(
        plan=plan,
        layout=layout,
        checksums=checksums,
        files=files,
        origin=_origin(fields["source"]),
        licence=licence,
        steps=tuple(map(_step, fields["steps"])) if "steps" in fields else _only_step(fields),
        dtype=CODES[fields["dtype"]],
        quantize=fields["quantize"],
        tied=tied,
        recipe=fields["recipe"],
    )


def _step(fields: dict[str, Any]) -> Step:
    dtype = None if fields["dtype"] is None else CODES[fields["dtype"]]
    _require(fields["quantize"] in (None, "int8"), "quantize")
    return Step(dtype, fields["quantize"], tuple(map(_origin, fields["adapters"])))


def _only_step(fields: dict[str, Any]) -> tuple[Step]:
    """Release 0.1 recorded the sum of the steps."""
    adapters = [] if fields["adapter"] is None else [fields["adapter"]]
    dtype = fields["dtype"] if fields["cast"] else None
    return (_step({"dtype": dtype, "quantize": fields["quantize"], "adapters": adapters}),)


def _origin(fields: dict[str, Any]) -> Origin:
    name, commit = fields["name"], fields["commit"]
    _require(isinstance(name, str) and (commit is None or _is_hex(commit)), "source")
    return Origin(name, commit)


def _plan(fields: dict[str, Any]) -> Plan:
    tp, tensors = fields["tp"], fields["tensors"]
    _require(is_count(tp) and 1 <= tp <= limits.RANKS, "tp")
    _require(0 < len(tensors) <= limits.TENSORS, "the count of tensors")
    cuts = {index: _cut(cut, tp) for index, cut in enumerate(fields["cuts"])}
    entries = []
    for name, (dtype, shape, cut, _, _) in tensors.items():
        _require(dtype in (*FLOATS, "I8") and is_shape(shape), name)
        entries.append(Entry(name, dtype, tuple(shape), None if cut is None else cuts[cut]))
    for shape, cut in {entry[2:] for entry in entries}:
        _require(cut is None or _covers(cut, shape), "a cut does not cover its tensor")
    parts: list[range] = []
    for part, lines in groupby(line[3] for line in tensors.values()):
        _require(part == len(parts), "parts out of order")
        start = parts[-1].stop if parts else 0
        parts.append(range(start, start + sum(1 for _ in lines)))
    return Plan(tp, tuple(entries), tuple(parts))


def _cut(fields: dict[str, Any], tp: int) -> Cut:
    ranges = tuple(tuple((start, stop) for start, stop in rank) for rank in fields["ranges"])
    _require(is_count(fields["axis"]) and len(ranges) == tp, "cut")
    for rank in ranges:
        bounds = [bound for span in rank for bound in span]
        _require(len(rank) <= 16 and all(map(is_count, bounds)) and bounds == sorted(bounds), "cut")
    return Cut(fields["axis"], ranges)


def _covers(cut: Cut, shape: Shape) -> bool:
    end = 0
    for start, stop in sorted(span for rank in cut.ranges for span in rank):
        if start > end:
            return False
        end = max(end, stop)
    return end == shape[cut.axis]
