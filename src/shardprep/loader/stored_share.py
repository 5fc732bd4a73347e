"""Where a rank's bytes lie in its parts, and the proof that they arrived as they were written."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from torch import Tensor

from shardprep.base.dtypes import WIDTH, Array
from shardprep.base.errors import ShardprepError
from shardprep.geometry.cuts import Pieces
from shardprep.layouts.layout import PartFile
from shardprep.loader import batches
from shardprep.loader.batches import Copy
from shardprep.loader.copying import Read, reader_of
from shardprep.loader.transfer import TORCH_TYPES
from shardprep.shards.checks import check_part_data, check_part_identity, refuse_added
from shardprep.shards.manifest import Manifest
from shardprep.storage.files import File
from shardprep.storage.local.folder import Folder
from shardprep.storage.location import Location


@dataclass(frozen=True)
class RankFiles:
    folder: Folder  # has the side files
    store: Location  # has the parts: the same folder, or a bucket
    manifest: Manifest
    rank: int
    parts: list[tuple[PartFile, File]]
    verify: bool

    def fetch_parts(self) -> None:
        """Into the folder, where DeepSpeed's own loader will look."""
        self.store.fetch([part.name for part, _ in self.parts])

    def refuse_added(self, is_read: Callable[[str], bool]) -> None:
        if self.verify:
            refuse_added(self.folder, self.manifest, is_read)


class StoredShare:
    def __init__(self, files: RankFiles) -> None:
        self._files, self._plan = files, files.manifest.plan
        self.places: dict[int, tuple[Read, int]] = {}  # by entry, in the order of the files
        for part, file in files.parts:
            read = reader_of(file)
            self.places |= {index: (read, start) for index, start in part.offsets.items()}
        self._hashes: dict[int, Array] = {}
        self._refetched: set[str] = set()

    def copies(self, index: int, target: Tensor, arrived: Read | None = None) -> Iterator[Copy]:
        """Those that fill the flat `target`: from its part, or from what has `arrived` of it."""
        entry = self._plan.entries[index]
        pieces, width = entry.pieces(self._plan.tp), WIDTH[entry.dtype]
        read, start = (arrived, 0) if arrived else self.places[index]
        hashes = self._hashes[index] = np.zeros(pieces.blocks, "<u8")
        for block, skipped, sizes in _runs(pieces, self._files.rank, width, batches.BATCH_BYTES):
            own = target[skipped // width : (skipped + sum(sizes)) // width]
            found = hashes[block : block + len(sizes)] if self._files.verify else None
            yield Copy(
                entry.name, TORCH_TYPES[entry.dtype], own, read, start + skipped, sizes, found
            )

    def check(self) -> list[int]:
        """Once all is copied. Returns the entries to copy again, from a cache that was mended."""
        store, manifest, again = self._files.store, self._files.manifest, []
        for part, _ in self._files.parts:
            try:
                # It may have been replaced since it was first checked.
                file = check_part_identity(store, manifest, part)
                if self._files.verify:
                    check_part_data(manifest, part, file, self._hashes)
            except ShardprepError:
                if part.name in self._refetched or not store.refetch(part.name):
                    raise
                self._refetched.add(part.name)
                read = reader_of(store.file(part.name))
                self.places |= {index: (read, start) for index, start in part.offsets.items()}
                again += part.offsets
        return again


@lru_cache(maxsize=4096)
def _runs(pieces: Pieces, rank: int, width: int, most: int) -> list[tuple[int, int, list[int]]]:
    """Each has its first block, its offset in the share, and its pieces' sizes, in bytes."""
    runs: list[tuple[int, int, list[int]]] = []
    for block in range(pieces.blocks):
        start, stop = (pieces.offset(rank, at) * width for at in (block, block + 1))
        if not runs or stop - runs[-1][1] > most - 64:
            runs.append((block, start, []))
        runs[-1][2].append(stop - start)
    return runs
