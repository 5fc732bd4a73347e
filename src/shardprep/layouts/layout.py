"""How a plan becomes files. Every name, header and offset is known before any data moves."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from shardprep.base.checksums import DIGEST_BYTES, HASH_BYTES, part_digest
from shardprep.base.dtypes import WIDTH, Array
from shardprep.encodings.encoding import Encoding
from shardprep.families.blueprint import Blueprint
from shardprep.geometry.cuts import Shape
from shardprep.geometry.plan import Item, Plan
from shardprep.tensors.tensor import Tensor

RANK_FILE = "rank-{rank:02}/part-{part:05}"


@dataclass(frozen=True)
class Contents:
    """What a folder will hold, whatever the tp."""

    config: dict[str, Any]
    blueprint: Blueprint
    dtype: str
    quantize: str | None
    tensors: dict[Item, Tensor]
    tied: dict[str, str]
    encodings: dict[str, Encoding]  # by logical weight, whose members are among the tensors
    carried: int = 0  # how many of the last tensors are no weights of the model

    def followed_by(self, carried: "Contents") -> "Contents":
        tensors, encodings = self.tensors | carried.tensors, self.encodings | carried.encodings
        return replace(self, tensors=tensors, encodings=encodings, carried=len(carried.tensors))


@dataclass(frozen=True)
class PartFile:
    """One rank's safetensors file of one part."""

    name: str
    rank: int
    index: int
    header: bytes  # with its length in front
    offsets: dict[int, int]  # entry index -> position in the file, in the file's order
    data_end: int  # the pieces' hashes and the digest follow, if the layout has them
    size: int

    def ending(self, hashes: Array) -> tuple[bytes, str]:
        """The bytes after the data, and the part's checksum, from the hashes of its pieces."""
        digest = part_digest(self.header, [hashes])
        whole = hashes.astype("<u8").tobytes() + digest
        return whole[len(whole) - (self.size - self.data_end) :], digest.hex()


class Line(NamedTuple):
    """One tensor in a file's header. Its bytes are the rank's shares of the entries, in order."""

    name: str
    shape: Shape
    entries: Sequence[int]


class Usage(NamedTuple):
    """How to start from a folder. Names enter the script only as literals."""

    launch: str  # what to do with the script
    script: str  # in Python, it defines `engine`
    on_hub: str = ""  # what a model card adds
    shortcut: str = ""  # what the end of a split adds
    language: str = "python"


class Layout:
    name: str
    pattern = RANK_FILE + ".safetensors"  # of tp, rank, part, number (from one) and parts
    prefix = ""  # before every tensor's name
    has_digest = True  # as a part's last tensor. If not, only the manifest has it
    has_hashes = False  # of its pieces, before the digest, so that each can be checked alone
    is_repacked = False  # then a part is checked as a whole file

    def arrange(self, contents: Contents, tp: int) -> Contents:
        """Renames, fuses and deals out the tensors, or refuses what this layout can't hold."""
        contents.blueprint.check_tp(tp)
        return contents

    def extra_files(self, plan: Plan) -> dict[str, bytes]:
        return {}

    def repack(self, written: Path, final: Path) -> None:
        """For a layout whose files are not safetensors: makes one from the part as written."""
        raise NotImplementedError

    def file_name(self, plan: Plan, rank: int, part: int) -> str:
        counts = {"tp": plan.tp, "parts": len(plan.parts)}
        return self.pattern.format(rank=rank, part=part, number=part + 1, **counts)

    def file_names(self, plan: Plan, rank: int | None = None) -> list[str]:
        """Of one rank, or of all: part by part, and rank by rank within a part."""
        ranks = range(plan.tp) if rank is None else [rank]
        return [self.file_name(plan, r, part) for part in range(len(plan.parts)) for r in ranks]

    def written_name(self, plan: Plan, rank: int, part: int) -> str:
        return self.file_name(plan, rank, part).rpartition(".")[0] + ".safetensors"

    def strays(self, plan: Plan, names: Iterable[str]) -> list[str]:
        """The files among `names` that are no parts of this plan, and would be loaded as such."""
        return []

    def module_of(self, name: str) -> str:
        """Neighbouring entries of one module share a part."""
        return name.rpartition(".")[0]

    def metadata(self, plan: Plan, rank: int) -> dict[str, str]:
        return {"format": "pt"}

    def lines(self, plan: Plan, rank: int, part: int) -> Iterable[Line]:
        for index in plan.parts[part]:
            entry = plan.entries[index]
            yield Line(entry.name, entry.pieces(plan.tp).shapes[rank], (index,))

    def part_file(self, plan: Plan, rank: int, part: int) -> PartFile:
        header: dict[str, Any] = {"__metadata__": self.metadata(plan, rank)}
        offsets, end = {}, 0

        def add(name: str, dtype: str, shape: tuple[int, ...], size: int) -> int:
            line = {"dtype": dtype, "shape": shape, "data_offsets": (end, end + size)}
            header[self.prefix + name] = line
            return end + size

        # safetensors allows no padding; widest types first keeps every tensor aligned.
        lines = self.lines(plan, rank, part)
        for line in sorted(lines, key=lambda line: -WIDTH[plan.entries[line.entries[0]].dtype]):
            size = 0
            for index in line.entries:
                entry, offsets[index] = plan.entries[index], end + size
                size += entry.pieces(plan.tp).sizes[rank] * WIDTH[entry.dtype]
            end = add(line.name, entry.dtype, line.shape, size)
        data_end = end
        if self.has_hashes:
            size = HASH_BYTES * sum(plan.entries[i].pieces(plan.tp).blocks for i in offsets)
            end = add(f"hashes.{part:05}", "U8", (size,), size)
        if self.has_digest:
            end = add(digest_name(part), "U8", (DIGEST_BYTES,), DIGEST_BYTES)
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % 64)
        start = 8 + len(text)
        return PartFile(
            self.written_name(plan, rank, part),
            rank,
            part,
            len(text).to_bytes(8, "little") + text,
            {index: start + offset for index, offset in offsets.items()},
            start + data_end,
            start + end,
        )


class ShardLayout(Layout, ABC):
    """One whose folder has a manifest."""

    options: tuple[str, str]  # the --layout and --format that choose it
    needs: tuple[str, ...] = ()  # modules, beyond those of every split
    engine = "DeepSpeed"  # the one that loads it
    carries = False  # prediction layers and the like, in parts that its engine never opens

    def folder_name(self, model: str, tp: int) -> str:
        return f"{model}-tp{tp}"

    def allowed_tp(self, contents: Contents) -> Sequence[int]:
        """Ascending. Like `arrange`, it refuses a model that this layout can't hold."""
        return range(1, contents.blueprint.largest_tp + 1)

    def label(self, name: str) -> str:
        """What a report calls an entry: the model's own name for it, if it has one."""
        return name

    def restore(
        self, entries: dict[str, Tensor], encodings: Mapping[str, Encoding]
    ) -> dict[str, Tensor]:
        """The inverse of `arrange`, for a folder that is readable."""
        return entries

    def restore_config(self, config: dict[str, Any]) -> dict[str, Any]:
        return config

    def stored_shapes(
        self, plan: Plan, encodings: Mapping[str, Encoding]
    ) -> dict[str, tuple[str, Shape]]:
        """The type and shape of each tensor that `restore` gives."""
        return {entry.name: (entry.dtype, entry.shape) for entry in plan.entries}

    @abstractmethod
    def usage(
        self, tp: int, dtype: str, address: str, on_hub: bool = False, revision: str | None = None
    ) -> Usage: ...

    def check_readable(self, label: str, origin: str) -> None:
        """Raises unless such a folder can be resharded and merged."""

    def check_loadable(self, label: str) -> None:
        """Raises unless `shardprep.load` takes such a folder."""


def digest_name(part: int) -> str:
    return f"digest.{part:05}"
