"""A shard folder as a source: each tensor is put back together, block by block."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from shardprep.base.checksums import block_hash, tensor_checksum
from shardprep.base.dtypes import NUMPY, WIDTH, Array, raw_bytes
from shardprep.base.errors import ShardprepError
from shardprep.checkpoints.checkpoint import Checkpoint
from shardprep.geometry.plan import Entry
from shardprep.shards.manifest import Manifest
from shardprep.shards.parts import Part
from shardprep.storage.files import Cursor, Extent, File
from shardprep.storage.location import Location
from shardprep.tensors.tensor import Note, Placement, Tensor


class Gathered(Tensor):
    """It opens only the parts that it reads, and leaves the proof of its pieces to them."""

    __slots__ = ("_entry", "_index", "parts")

    def __init__(self, entry: Entry, index: int, parts: Sequence[Part]) -> None:
        super().__init__(entry.dtype, entry.shape, None)
        self._entry, self._index, self.parts = entry, index, parts  # by rank

    def placement(self) -> Placement:
        return Placement(self._entry.cut, len(self.parts), self._start, self._note)

    def blocks(self, first: int = 0) -> Iterator[Array]:
        return self._read(first, self._note)

    def _read(self, first: int, note: Note) -> Iterator[Array]:
        pieces, width = self._entry.pieces(len(self.parts)), WIDTH[self.dtype]
        scratch = np.empty(min(self.step, self.rows) * self.width, NUMPY[self.dtype])
        cursors: dict[int, Cursor] = {}
        with ExitStack() as stack:
            for block, (_, rows) in enumerate(self.buffers(first), first):
                for rank in range(len(self.parts)):
                    begin, end = pieces.offset(rank, block), pieces.offset(rank, block + 1)
                    if end > begin:
                        (file, start), piece = self._start(rank), scratch[: end - begin]
                        if rank not in cursors:
                            ends = start + begin * width, start + pieces.sizes[rank] * width
                            cursors[rank] = stack.enter_context(file.cursor(*ends))
                        cursors[rank].read_at(start + begin * width, raw_bytes(piece))
                        note(rank, block, np.array([block_hash(raw_bytes(piece))], "<u8"))
                        pieces.put(rank, block, piece, rows)
                yield rows

    def _start(self, rank: int) -> tuple[File, int]:
        return self.parts[rank].file, self.parts[rank].layout.offsets[self._index]

    def _note(self, rank: int, block: int, hashes: Array) -> None:
        self.parts[rank].note(self._index, block, hashes)


class _Proved(Gathered):
    """By a checksum that covers all of it, so no block is proved until the last is handed out."""

    __slots__ = ("_checksum",)

    def __init__(self, entry: Entry, index: int, parts: Sequence[Part], checksum: str) -> None:
        super().__init__(entry, index, parts)
        self._checksum, (file, start) = checksum, self._start(0)
        size = entry.pieces(len(parts)).sizes[0] * WIDTH[entry.dtype]
        self.extent = Extent(file, start, start + size)

    def blocks(self, first: int = 0) -> Iterator[Array]:
        count = self._entry.pieces(len(self.parts)).blocks
        hashes = np.full((count, len(self.parts)), block_hash(b""), "<u8")

        def note(rank: int, block: int, found: Array) -> None:
            hashes[block, rank] = found[0]

        for block, rows in enumerate(self._read(0, note)):  # even if it resumes
            if block == count - 1 and tensor_checksum(hashes) != self._checksum:
                raise ShardprepError(
                    f"The shards of {self._entry.name} fail their checksum. `shardprep verify` "
                    "names the damaged file; copy or download that one again."
                )
            if block >= first:
                yield rows


def parts_of_shards(location: Location, manifest: Manifest) -> list[list[Part]]:
    """By part, and then by rank. None is opened yet."""
    plan = manifest.plan
    return [
        [Part(location, manifest, rank, index) for rank in range(plan.tp)]
        for index in range(len(plan.parts))
    ]


def gathered_tensors(manifest: Manifest, parts: Sequence[Sequence[Part]]) -> dict[str, Tensor]:
    """For a loader, which reads some of each, and then has the parts prove what it read."""
    entries = manifest.plan.entries
    return {
        entries[index].name: Gathered(entries[index], index, own)
        for indices, own in zip(manifest.plan.parts, parts, strict=False)
        for index in indices
    }


def read_shard_folder(location: Location, manifest: Manifest) -> Checkpoint:
    """For a writer, which reads each tensor whole. Every part must be there."""
    manifest.layout.check_readable(location.label, manifest.history.origin.name)
    parts, entries = parts_of_shards(location, manifest), manifest.plan.entries
    files = [part.file for of_rank in zip(*parts, strict=True) for part in of_rank]
    tensors: dict[str, Tensor] = {
        entries[index].name: _Proved(entries[index], index, own, manifest.checksums[index])
        for indices, own in zip(manifest.plan.parts, parts, strict=True)
        for index in indices
    }
    return Checkpoint(manifest.layout.restore(tensors, manifest.encodings), files)
