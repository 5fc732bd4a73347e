"""A shard folder as a source: each tensor is put back together, block by block."""

from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np

from shardprep.base.checksums import block_hash, tensor_checksum
from shardprep.base.dtypes import NUMPY, WIDTH, Array, raw_bytes
from shardprep.base.errors import ShardprepError
from shardprep.checkpoints.checkpoint import Checkpoint
from shardprep.geometry.plan import Entry
from shardprep.shards.checks import check_size
from shardprep.shards.manifest import Manifest
from shardprep.storage.files import Extent, File
from shardprep.storage.location import Location
from shardprep.tensors.tensor import Tensor


class Gathered(Tensor):
    """Its checksum covers all of it, so no block is proved until the last has been handed out."""

    def __init__(self, entry: Entry, checksum: str, places: list[tuple[File, int]]) -> None:
        self._pieces = entry.pieces(len(places))
        self._name, self._checksum, self._places = entry.name, checksum, places
        file, start = places[0]
        stop = start + self._pieces.sizes[0] * WIDTH[entry.dtype]
        super().__init__(entry.dtype, entry.shape, Extent(file, start, stop))

    def blocks(self, first: int = 0) -> Iterator[Array]:
        pieces, width = self._pieces, WIDTH[self.dtype]
        hashes = np.empty((pieces.blocks, len(self._places)), "<u8")
        scratch = np.empty(min(self.step, self.rows) * self.width, NUMPY[self.dtype])
        with ExitStack() as stack:
            cursors = [
                stack.enter_context(file.cursor(start, start + size * width))
                for (file, start), size in zip(self._places, pieces.sizes, strict=True)
            ]
            # The checksum covers the whole tensor, so even a resumed read begins at its start.
            for block, (_, rows) in enumerate(self.buffers(0)):
                for rank, (_, start) in enumerate(self._places):
                    begin, end = pieces.offset(rank, block), pieces.offset(rank, block + 1)
                    piece = scratch[: end - begin]
                    if end > begin:
                        cursors[rank].read_at(start + begin * width, raw_bytes(piece))
                        pieces.put(rank, block, piece, rows)
                    hashes[block, rank] = block_hash(raw_bytes(piece))
                if block == pieces.blocks - 1 and tensor_checksum(hashes) != self._checksum:
                    raise ShardprepError(
                        f"The shards of {self._name} fail their checksum. `shardprep verify` "
                        "names the damaged file; copy or download that one again."
                    )
                if block >= first:
                    yield rows


def read_shard_folder(location: Location, manifest: Manifest) -> Checkpoint:
    plan = manifest.plan
    manifest.layout.check_readable(location.label, manifest.history.origin.name)
    files: list[File] = []
    places: list[list[tuple[File, int]]] = [[] for _ in plan.entries]
    for rank in range(plan.tp):
        for index in range(len(plan.parts)):
            part = manifest.layout.part_file(plan, rank, index)
            files.append(check_size(location, part.name, part.size))
            files[-1].checksum = manifest.files[part.name].checksum
            for entry, offset in part.offsets.items():
                places[entry].append((files[-1], offset))
    tensors: dict[str, Tensor] = {
        entry.name: Gathered(entry, checksum, place)
        for entry, checksum, place in zip(plan.entries, manifest.checksums, places, strict=True)
    }
    return Checkpoint(manifest.layout.restore(tensors, manifest.encodings), files)
