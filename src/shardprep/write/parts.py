"""Fills the part files, flushing and journalling behind the threads that write."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from shardprep.base.checksums import DIGEST_BYTES, part_digest
from shardprep.base.workers import Workers, thread_count
from shardprep.geometry.plan import Plan
from shardprep.layouts.layout import Layout
from shardprep.shards.checks import hash_share, piece_bounds
from shardprep.shards.manifest import FileRecord
from shardprep.storage.files import LocalFile
from shardprep.storage.local.durable import start_flushing, sync, write_at
from shardprep.tensors.tensor import Tensor
from shardprep.tensors.transposed import SPILL_FOLDER
from shardprep.write.journal import Claim, Journal
from shardprep.write.stream import Hashes, Put, Sink, stream

FLUSH_EVERY = 2**27  # bytes: the disk works while the threads do
MOST_AT_RISK = 900_000_000  # writers wait here, so a crash never costs a gigabyte
_SYNCS_AT_ONCE = 8  # one by one, the disk would idle through each file's commit


class PartWriter(Sink):
    def __init__(self, folder: Path, plan: Plan, layout: Layout, whole_tensors: bool) -> None:
        """With `whole_tensors`, no block is journalled before its tensor's last one is."""
        self._folder, self._plan, self._whole_tensors = folder, plan, whole_tensors
        self._layout = layout
        self._journal = Journal(folder)
        self.hashes = Hashes(plan)
        self._part_of = [part for part, entries in enumerate(plan.parts) for _ in entries]
        self._paths = [
            [folder / layout.written_name(plan, rank, part) for rank in range(plan.tp)]
            for part in range(len(plan.parts))
        ]
        self._offsets = np.zeros((len(plan.entries), plan.tp), np.int64)
        self.sizes: dict[str, int] = {}
        for rank, index in self._all_parts():
            part = layout.part_file(plan, rank, index)
            self._offsets[list(part.offsets), rank] = list(part.offsets.values())
            self.sizes[part.name] = part.size

        self._changed = threading.Condition()
        self._waiting: list[tuple[int, int, int]] = []  # entry, block number, bytes
        self._at_risk = 0
        self._writing = True
        self._failure: Exception | None = None

    def write(self, tensors: Sequence[Tensor], claim: Claim, action: str) -> dict[str, FileRecord]:
        self._create_or_resume(claim)
        flusher = threading.Thread(target=self._flush_until_done, daemon=True)
        flusher.start()
        spill = SPILL_FOLDER.set(self._folder)
        try:
            stream(self._plan, tensors, self.hashes, self, action)
        finally:
            SPILL_FOLDER.reset(spill)
            with self._changed:
                self._writing = False
                self._changed.notify_all()
            flusher.join()
        if self._failure:
            raise self._failure
        return dict(self._seal(rank, part) for rank, part in self._all_parts())

    @contextmanager
    def open(self, entry: int) -> Iterator[Put]:
        starts = self._offsets[entry].tolist()
        with ExitStack() as stack:
            descriptors = []
            for path in self._paths[self._part_of[entry]]:
                descriptors.append(os.open(path, os.O_WRONLY))
                stack.callback(os.close, descriptors[-1])

            def put(rank: int, at: int, data: memoryview) -> None:
                write_at(descriptors[rank], data, starts[rank] + at)
                start_flushing(descriptors[rank], starts[rank] + at, len(data))

            yield put

    def finished(self, entry: int, block: int, size: int) -> None:
        with self._changed:
            self._waiting.append((entry, block, size))
            self._at_risk += size
            if self._at_risk >= FLUSH_EVERY:
                self._changed.notify_all()
            self._changed.wait_for(lambda: self._at_risk < MOST_AT_RISK or self._failure)
        if self._failure:
            raise self._failure

    def _all_parts(self) -> Iterator[tuple[int, int]]:
        return ((r, p) for r in range(self._plan.tp) for p in range(len(self._plan.parts)))

    def _create_or_resume(self, claim: Claim) -> None:
        paths = {self._folder / name: size for name, size in self.sizes.items()}
        if all(path.is_file() and path.stat().st_size == size for path, size in paths.items()):
            self._journal.replay(self.hashes)
            self._forget_damaged_blocks()
            return
        self._journal.begin(claim)  # whatever it recorded is no longer all there
        for path, size in paths.items():
            path.parent.mkdir(exist_ok=True)
            with path.open("wb") as file:
                file.truncate(size)
        for folder in {self._folder, *(path.parent for path in paths)}:
            sync(folder)

    def _forget_damaged_blocks(self) -> None:
        """The journal says what was written. The parts may have been changed since."""
        plan, hashes = self._plan, self.hashes

        def check(entry: int) -> None:
            done = hashes.done[hashes.blocks_of(entry)]
            count = len(done) if done.all() else int(done.argmin())
            for rank, path in enumerate(self._paths[self._part_of[entry]]):
                file, bounds = LocalFile(path), piece_bounds(plan, rank, entry)[: count + 1]
                file.read_once()
                found = hash_share(file, int(self._offsets[entry, rank]), bounds, workers.check)
                done[:count] &= found == hashes.of_entry(entry)[:count, rank]

        workers: Workers[int] = Workers(thread_count())
        entries = range(len(plan.entries))
        workers.run(check, (e for e in entries if hashes.done[hashes.blocks_of(e)].any()))

    def _proved(self, entry: int, block: int) -> range:
        """The blocks that may be journalled once this one is on disk."""
        if not self._whole_tensors:
            return range(block, block + 1)
        first, stop = self.hashes.first_block[entry : entry + 2]
        return range(first, stop) if block == stop - 1 else range(0)

    def _flush_until_done(self) -> None:
        writing = True
        while writing:
            with self._changed:
                self._changed.wait_for(lambda: self._at_risk >= FLUSH_EVERY or not self._writing, 5)
                batch, self._waiting, writing = self._waiting, [], self._writing
            try:
                parts = {self._part_of[entry] for entry, _, _ in batch}
                paths = [path for part in parts for path in self._paths[part]]
                Workers[Path](_SYNCS_AT_ONCE).run(partial(sync, release=True), paths)
                if proved := [n for entry, block, _ in batch for n in self._proved(entry, block)]:
                    self._journal.append(proved, self.hashes)
            except Exception as error:
                self._failure, writing = error, False
            with self._changed:
                self._at_risk -= sum(size for _, _, size in batch)
                self._changed.notify_all()

    def _seal(self, rank: int, index: int) -> tuple[str, FileRecord]:
        """The header goes in last, so that nothing can open a part that is not finished."""
        part = self._layout.part_file(self._plan, rank, index)
        hashes = (self.hashes.of_entry(entry)[:, rank] for entry in self._plan.parts[index])
        digest = part_digest(part.header, hashes)
        with self._paths[index][rank].open("r+b", buffering=0) as file:
            if self._layout.has_digest:
                write_at(file.fileno(), digest, part.size - DIGEST_BYTES)
            write_at(file.fileno(), part.header, 0)
            os.fsync(file.fileno())
        return part.name, FileRecord(part.size, digest.hex())
