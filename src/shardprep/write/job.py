"""One resumable write of a plan into a folder, as both split and merge need it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import xxhash

from shardprep.base.checksums import file_checksum
from shardprep.base.errors import ShardprepError
from shardprep.base.messages import say
from shardprep.geometry.plan import Plan
from shardprep.layouts.layout import Layout
from shardprep.shards.manifest import FileRecord
from shardprep.shards.verification import bad_files
from shardprep.storage.files import File
from shardprep.storage.local.durable import write_atomically
from shardprep.storage.location import Folder
from shardprep.tensors.tensor import Tensor
from shardprep.write.comparison import differing
from shardprep.write.journal import Claim
from shardprep.write.output import Output, locked_output
from shardprep.write.parts import PartWriter


@dataclass(frozen=True)
class Written:
    output: Output
    parts: dict[str, FileRecord]
    checksums: tuple[str, ...]


@dataclass(frozen=True)
class Job:
    plan: Plan
    layout: Layout
    tensors: Sequence[Tensor]
    source_files: Sequence[File]
    side_files: dict[str, bytes]
    settings: str  # whatever else decides the bytes

    def __post_init__(self) -> None:
        for entry, tensor in zip(self.plan.entries, self.tensors, strict=True):
            assert (entry.dtype, entry.shape) == (tensor.dtype, tensor.shape), entry.name

    def recipe(self) -> str:
        """What is to be written, as far as the options and samples of the source can tell."""
        plan = self.plan
        small = {name: file_checksum(data) for name, data in self.side_files.items()}
        source = [file.checksum or file.identity() for file in self.source_files]
        recipe = xxhash.xxh3_128(
            ascii((self.settings, plan.tp, plan.parts, small, source)).encode()
        )
        for entry in plan.entries:
            recipe.update(ascii(entry[:3]).encode())
        recipe.update(ascii(list(dict.fromkeys(entry.cut for entry in plan.entries))).encode())
        return recipe.hexdigest()

    def stamp(self) -> str:
        """Changes whenever the source may have. Empty if the recipe names its contents exactly."""
        stamps = "".join(file.stamp() for file in self.source_files if not file.checksum)
        return stamps and file_checksum(stamps.encode())

    @contextmanager
    def writing(
        self, folder: Path, sources: list[Path], force: bool, action: str, later: Sequence[str] = ()
    ) -> Iterator[Written | None]:
        """Write the parts and small files, and hold the folder while the caller finishes it.

        `later` are the files that the caller will add. Yields None if there is nothing to do.
        """
        stamp = self.stamp()  # before the samples are taken
        claim = Claim(
            self.recipe(), [*self.side_files, *self.layout.file_names(self.plan), *later], stamp
        )
        with locked_output(folder, claim, sources) as output:
            if not force and self._is_done(output):
                yield None
                return
            writer = PartWriter(
                folder, self.plan, self.layout, any(f.checksum for f in self.source_files)
            )
            sizes = writer.sizes | {name: len(data) for name, data in self.side_files.items()}
            if output.begin(sizes, force):
                say(f"Resuming the unfinished work in {folder}.")
            for file in self.source_files:
                file.read_once()
            parts = writer.write(self.tensors, claim, action)
            if self.stamp() != stamp:
                raise ShardprepError(
                    "The source changed while it was being read. Wait until whatever writes it "
                    "has finished, then run this again with --force."
                )
            for name, data in self.side_files.items():
                write_atomically(folder, name, data)
            yield Written(output, parts, writer.hashes.checksums())

    def _is_done(self, output: Output) -> bool:
        """Whether the folder holds this job's result, whichever release wrote it and from where."""
        if (manifest := output.manifest()) is None:
            return False
        if output.is_witnessed(manifest):
            return True
        theirs, ours = manifest.plan, self.plan
        small = {name: file_checksum(data) for name, data in self.side_files.items()}
        if (theirs.tp, theirs.entries, theirs.parts) != (ours.tp, ours.entries, ours.parts):
            return False
        if small != {name: manifest.files[name].checksum for name in manifest.side_files}:
            return False
        is_known = manifest.recipe == output.claim.recipe and not output.claim.stamp
        if not is_known and differing(manifest, self.tensors, first_only=True):
            return False
        if bad_files(Folder(output.folder), manifest, range(ours.tp)):
            raise output.occupied("these shards, but some files are missing or changed")
        output.witness(manifest)
        return True
