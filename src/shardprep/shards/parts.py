"""One rank's file of one part, opened when first needed, and the proof of what was read of it."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import numpy as np

from shardprep.base.checksums import HASH_BYTES
from shardprep.base.dtypes import Array
from shardprep.base.errors import ShardprepError
from shardprep.base.workers import Workers, thread_count
from shardprep.layouts.layout import PartFile
from shardprep.shards.checks import check_part_identity, hash_share, mending, open_part
from shardprep.shards.manifest import Manifest
from shardprep.storage.files import File, damaged
from shardprep.storage.location import Location, Unavailable


class Part:
    def __init__(self, location: Location, manifest: Manifest, rank: int, index: int) -> None:
        self.location, self.rank = location, rank
        self.name = manifest.layout.file_name(manifest.plan, rank, index)
        self._manifest, self._index = manifest, index
        self._was_refetched = False
        self._table: Array | None = None  # every piece's hash, once it is proved
        self._noted: list[tuple[int, int, Array]] = []  # entry, first block, hashes
        self._damage: list[ShardprepError] = []  # pieces that did not decompress

    @cached_property
    def layout(self) -> PartFile:
        return self._manifest.layout.part_file(self._manifest.plan, self.rank, self._index)

    @property
    def data_bytes(self) -> int:
        return self.layout.data_end - len(self.layout.header)

    @property
    def is_compressed(self) -> bool:
        return self._manifest.compressed

    @property
    def path(self) -> Path | None:
        """Of the file as it is stored, if that is on this machine."""
        return self.location.file(self.name).path

    @cached_property
    def file(self) -> File:
        return mending(self.location, self.name, self._open)

    def confirm(self) -> None:
        """That it is whole, this rank's and from this split, without hashing its data."""
        self.file = mending(self.location, self.name, self._open_checked)

    def note(self, entry: int, block: int, hashes: Array) -> None:
        """Any thread gives the hashes of the pieces that it has read, from that block on."""
        self._noted.append((entry, block, hashes))

    def was_mended(self, verify: bool) -> bool:
        """Raises unless all that was read of it is right, or its cached copy could be replaced."""
        noted, self._noted = self._noted, []
        damage, self._damage[:] = self._damage[:1], []
        try:
            # It may have been replaced since it was first checked.
            self._open_checked()
            if damage:
                raise damage[0]
            if verify and noted:
                self._prove(noted)
            return False
        except ShardprepError as error:
            is_final = isinstance(error, Unavailable) or self._was_refetched
            if is_final or not self.location.refetch(self.name):
                raise
        self._was_refetched = True
        self.confirm()
        return True

    def _open(self) -> File:
        file = open_part(self.location, self._manifest, self.layout, self._damage.append)
        file.checksum = self._manifest.files[self.name].checksum
        return file

    def _open_checked(self) -> File:
        return check_part_identity(self._manifest, self.layout, self._open())

    def _prove(self, noted: list[tuple[int, int, Array]]) -> None:
        plan, layout = self._manifest.plan, self.layout
        entries = plan.parts[self._index]
        counts = (plan.entries[entry].pieces(plan.tp).blocks for entry in entries)
        firsts = list(accumulate(counts, initial=0))
        found = [(firsts[entry - entries.start] + block, hashes) for entry, block, hashes in noted]
        if self._table is not None:
            table = self._table
        elif self._manifest.layout.has_hashes:
            table = np.frombuffer(self.file.read(layout.data_end, HASH_BYTES * firsts[-1]), "<u8")
        else:
            table = self._complete(found, firsts)
        places = np.concatenate([np.arange(at, at + len(hashes)) for at, hashes in found])
        is_right = np.array_equal(table[places], np.concatenate([hashes for _, hashes in found]))
        if not is_right or layout.ending(table)[1] != self._manifest.files[self.name].checksum:
            raise damaged(self.file.name, "its data fails its checksum")
        self._table = table

    def _complete(self, found: list[tuple[int, Array]], firsts: list[int]) -> Array:
        """Formats 1 and 2 prove a part only whole, so the unwanted pieces are read too."""
        table, is_known = np.zeros(firsts[-1], "<u8"), np.zeros(firsts[-1], bool)
        for at, hashes in found:
            table[at : at + len(hashes)], is_known[at : at + len(hashes)] = hashes, True

        def hash_rest(index: int) -> None:
            entry = self._manifest.plan.parts[self._index][index]
            own = slice(firsts[index], firsts[index + 1])
            bounds = self._manifest.plan.piece_bounds(self.rank, entry)
            edges = np.flatnonzero(np.diff(~is_known[own], prepend=False, append=False))
            for first, stop in edges.reshape(-1, 2):
                rest = [bound - bounds[first] for bound in bounds[first : stop + 1]]
                start = self.layout.offsets[entry] + bounds[first]
                table[own][first:stop] = hash_share(self.file, start, rest, workers.check)

        workers: Workers[int] = Workers(thread_count())
        unknown = np.searchsorted(firsts, np.flatnonzero(~is_known), "right") - 1
        workers.run(hash_rest, np.unique(unknown).tolist())
        return table


def open_parts(location: Location, whole: Sequence[Part], others: Sequence[Part]) -> None:
    """The Hub gives those that are needed whole through its cache, and the others by range."""
    store = location.for_loading([part.name for part in whole])
    for part in whole:
        part.location = store
    Workers[Part](location.parallel_reads).run(Part.confirm, [*whole, *others])


def mended_parts(parts: Sequence[Part], verify: bool) -> list[str]:
    """Proves what was read of each, and names those that must be read again."""
    opened, mended = [part for part in parts if "file" in vars(part)], list[str]()

    def prove(part: Part) -> None:
        if part.was_mended(verify):
            mended.append(part.name)

    Workers[Part](max((part.location.parallel_reads for part in opened), default=0)).run(
        prove, opened
    )
    return sorted(mended)
