"""All that one resumable write needs, for a split and a merge alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import xxhash

from shardprep.base.checksums import file_checksum
from shardprep.base.version import VERSION
from shardprep.geometry.plan import Plan
from shardprep.layouts.layout import Layout
from shardprep.shards.manifest import FileRecord, Receipt
from shardprep.storage.files import File
from shardprep.tensors.tensor import Tensor
from shardprep.write.journal import Claim, journal_name


@dataclass(frozen=True)
class Job:
    plan: Plan
    layout: Layout
    tensors: Sequence[Tensor]  # by entry
    source_files: Sequence[File]
    side_files: dict[str, bytes]
    settings: str  # whatever else decides the bytes
    closing_name: str  # of the file that marks the folder as whole
    closing: Callable[[Receipt, str], bytes]  # its contents, from all files and the recipe
    compressed: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        for entry, tensor in zip(self.plan.entries, self.tensors, strict=True):
            assert (entry.dtype, entry.shape) == (tensor.dtype, tensor.shape), entry.name

    @cached_property
    def claim(self) -> Claim:
        stamp = self.stamp()  # before the samples are taken
        files = [*self.side_files, *self.layout.file_names(self.plan), self.closing_name]
        return Claim(self._recipe(), files + self.working_files, stamp, VERSION)

    @property
    def working_files(self) -> list[str]:
        """Those that go once the folder is whole."""
        plan, parts = self.plan, range(len(self.plan.parts))
        written = {self.layout.written_name(plan, r, p) for p in parts for r in range(plan.tp)}
        return [*sorted(written - {*self.layout.file_names(plan)}), *map(journal_name, parts)]

    @property
    def side_records(self) -> dict[str, FileRecord]:
        files = sorted(self.side_files.items())
        return {name: FileRecord(len(data), file_checksum(data)) for name, data in files}

    def part_bytes(self, index: int) -> int:
        return sum(self.tensors[entry].nbytes for entry in self.plan.parts[index])

    def stamp(self) -> str:
        """Changes whenever the source may have. Empty if the recipe names its contents exactly."""
        stamps = "".join(file.stamp() for file in self.source_files if not file.checksum)
        return stamps and file_checksum(stamps.encode())

    def _recipe(self) -> str:
        """What is to be written, as far as the options and samples of the source can tell."""
        plan, source = self.plan, [file.checksum or file.identity() for file in self.source_files]
        facts = self.settings, self.layout.name, plan.tp, plan.parts, self.side_records, source
        recipe = xxhash.xxh3_128(ascii([facts, self.compressed]).encode())
        for entry in plan.entries:
            recipe.update(ascii(entry[:3]).encode())
        recipe.update(ascii(list(dict.fromkeys(entry.cut for entry in plan.entries))).encode())
        return recipe.hexdigest()
