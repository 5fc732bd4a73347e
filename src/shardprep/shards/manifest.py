"""shardprep.json: written last, so a folder that has one is whole."""

import io
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import msgspec

from shardprep.base.checksums import file_checksum
from shardprep.base.dtypes import NAMES
from shardprep.base.version import VERSION
from shardprep.encodings.encoding import Encoding, encoding_names
from shardprep.geometry.cuts import Cut
from shardprep.geometry.plan import Plan
from shardprep.layouts.layout import ShardLayout
from shardprep.shards.history import History

FORMAT = 3

_SEAL = b'"checksum": "'


class FileRecord(NamedTuple):
    size: int
    checksum: str  # a safetensors part's digest, or else a hash of the whole file


class Receipt(NamedTuple):
    """For what has been written: one part, or a whole folder."""

    checksums: tuple[str, ...]  # by entry
    files: dict[str, FileRecord]


@dataclass(frozen=True)
class Manifest:
    """The last three fields are known only once the parts are written."""

    plan: Plan
    layout: ShardLayout
    dtype: str
    quantize: str | None
    tied: dict[str, str]
    encodings: dict[str, Encoding]  # by logical weight. Format 1 leaves them to `quantize`
    history: History
    config: dict[str, Any] | None  # as config.json was written. Formats 1 and 2 don't say
    compressed: bool = False
    format: int = FORMAT
    checksums: tuple[str, ...] = ()  # by entry
    files: dict[str, FileRecord] = field(default_factory=dict)
    recipe: str = ""

    @property
    def side_files(self) -> list[str]:
        parts = set(self.layout.file_names(self.plan))
        return [name for name in self.files if name not in parts]

    @property
    def disk_bytes(self) -> int:
        return sum(record.size for record in self.files.values())

    @property
    def own_files(self) -> set[str]:
        """Those that every folder of this plan and layout has."""
        plan = self.plan
        return {*self.layout.file_names(plan), "config.json", *self.layout.extra_files(plan)}

    @property
    def without_carried(self) -> "Manifest":
        """What the DeepSpeed routes load: as if the source had no prediction layers or the like."""
        if (plan := self.plan.without_carried) is self.plan:
            return self
        names = {entry.name for entry in plan.entries}
        gone = {*self.layout.file_names(self.plan)} - {*self.layout.file_names(plan)}
        return replace(
            self,
            plan=plan,
            encodings={n: e for n, e in self.encodings.items() if e.names(n)[0] in names},
            checksums=self.checksums[: len(plan.entries)],
            files={name: record for name, record in self.files.items() if name not in gone},
        )

    @property
    def encoding_names(self) -> list[str]:
        return encoding_names(self.encodings) or ([self.quantize] if self.quantize else [])

    def completed(self, receipt: Receipt, recipe: str) -> bytes:
        whole = replace(self, checksums=receipt.checksums, files=receipt.files, recipe=recipe)
        body = io.BytesIO()  # line by line, since there may be 500,000 tensors
        body.write(b"{\n")
        for key, value in whole._fields().items():
            body.writelines(map(str.encode, chain([f'"{key}": '], _one_per_line(value), [",\n"])))
        return seal(body.getvalue())

    def _tensor_fields(self, cuts: dict[Cut, int]) -> Iterator[tuple[str, list[Any]]]:
        for part, indices in enumerate(self.plan.parts):
            for index in indices:
                name, dtype, shape, cut = self.plan.entries[index]
                yield name, [dtype, shape, cut and cuts[cut], part, self.checksums[index]]

    def _encoding_fields(self) -> list[dict[str, Any]]:
        users = defaultdict(list)
        for name, encoding in self.encodings.items():
            users[encoding].append(name)
        return [
            {"encoding": msgspec.to_builtins(encoding), "weights": names}
            for encoding, names in users.items()
        ]

    def _fields(self) -> dict[str, Any]:
        plan, history = self.plan, self.history
        cuts = {cut: i for i, cut in enumerate(dict.fromkeys(e.cut for e in plan.entries if e.cut))}
        return {
            "format": self.format,
            "written_by": f"shardprep {VERSION}",
            "layout": self.layout.name,
            "compressed": self.compressed,
            "tp": plan.tp,
            "dtype": NAMES[self.dtype],
            "quantize": self.quantize,
            "source": vars(history.origin),
            "licence": history.licence,
            "steps": [
                {"dtype": cast and NAMES[cast], "quantize": quantize, "adapters": [*map(vars, own)]}
                for cast, quantize, own in history.steps
            ],
            "recipe": self.recipe,
            "config": self.config,
            "carried_parts": plan.carried_parts,
            "carried_lost": history.carried_lost,
            "tied": self.tied,
            "files": self.files,
            "encodings": self._encoding_fields(),
            "cuts": [cut._asdict() for cut in cuts],
            "tensors": self._tensor_fields(cuts),
        }


def seal(body: bytes) -> bytes:
    """The last field is a checksum of every byte before it."""
    return b"".join([body, _SEAL, file_checksum(body).encode(), b'"\n}\n'])


def is_sealed(data: bytes) -> bool:
    return seal(data[: data.rfind(_SEAL)]) == data


def _one_per_line(value: Any) -> Iterator[str]:
    """An iterator stands for a mapping's items."""
    if value and isinstance(value, dict | Iterator):
        pairs = value.items() if isinstance(value, dict) else value
        brackets, lines = "{}", (f"{json.dumps(key)}: {json.dumps(item)}" for key, item in pairs)
    elif value and isinstance(value, list):
        brackets, lines = "[]", (json.dumps(item) for item in value)
    else:
        yield json.dumps(value)
        return
    yield f"{brackets[0]}\n  {next(lines)}"
    yield from (f",\n  {line}" for line in lines)
    yield f"\n{brackets[1]}"
