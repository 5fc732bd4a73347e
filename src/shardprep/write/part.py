"""Writes every rank's file of one part, flushing and journalling behind the threads that write."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from shardprep.base.messages import Advance
from shardprep.base.workers import Workers, thread_count
from shardprep.shards.checks import hash_share, record_of
from shardprep.shards.manifest import FileRecord, Receipt
from shardprep.storage.destination import Draft, Editable
from shardprep.tensors.tensor import Tensor
from shardprep.write.cutting import Hashes, Put, Sink, cut_tensors
from shardprep.write.job import Job
from shardprep.write.journal import PartJournal

FLUSH_EVERY = 2**27  # bytes: the disk works while the threads do
MOST_AT_RISK = 900_000_000  # writers wait here, so a crash never costs a gigabyte
_FLUSHES_AT_ONCE = 8  # one by one, the disk would idle through each file's commit


def write_part(job: Job, destination: Editable, index: int, advance: Advance) -> Receipt:
    """Needs nothing from the other parts, and goes on from wherever an earlier attempt stopped."""
    writer, entries = _PartWriter(job, destination, index), job.plan.parts[index]
    for file in job.source_files:
        file.read_once()
    writer.fill(job.tensors[entries.start : entries.stop], advance)
    records = dict(map(writer.seal, range(job.plan.tp)))
    writer.flush()
    return Receipt(writer.hashes.checksums(), records)


class _PartWriter(Sink):
    def __init__(self, job: Job, destination: Editable, index: int) -> None:
        self._job, self._destination, self._index = job, destination, index
        self._plan, self._first = job.plan.part(index), job.plan.parts[index].start
        self._files = [job.layout.part_file(job.plan, rank, index) for rank in range(job.plan.tp)]
        self._drafts = [destination.draft(file.name, file.size) for file in self._files]
        # A source with checksums proves a tensor only at its last block.
        self._whole_tensors = any(file.checksum for file in job.source_files)
        self.hashes = Hashes(self._plan)
        self._journal = PartJournal(destination, job.claim, index, self.hashes)
        if not any(draft.is_new for draft in self._drafts):
            self._journal.replay()
            self._forget_damaged_blocks()
        self._journal.begin()

        self._changed = threading.Condition()
        self._waiting: list[tuple[int, int, int]] = []  # entry, block number, bytes
        self._at_risk = 0
        self._writing = True
        self._failure: Exception | None = None

    def fill(self, tensors: Sequence[Tensor], advance: Advance) -> None:
        flusher = threading.Thread(target=self._flush_until_done, daemon=True)
        flusher.start()
        spill = self._destination.spill_folder
        try:
            cut_tensors(self._plan, tensors, self.hashes, self, advance, spill_folder=spill)
        finally:
            with self._changed:
                self._writing = False
                self._changed.notify_all()
            flusher.join()
        if self._failure:
            raise self._failure

    @contextmanager
    def open(self, entry: int) -> Iterator[Put]:
        starts = [file.offsets[self._first + entry] for file in self._files]
        with ExitStack() as stack:
            writers = [stack.enter_context(draft.open()) for draft in self._drafts]
            yield lambda rank, at, data: writers[rank](data, starts[rank] + at)

    def finished(self, entry: int, block: int, size: int) -> None:
        with self._changed:
            self._waiting.append((entry, block, size))
            self._at_risk += size
            if self._at_risk >= FLUSH_EVERY:
                self._changed.notify_all()
            self._changed.wait_for(lambda: self._at_risk < MOST_AT_RISK or self._failure)
        if self._failure:
            raise self._failure

    def flush(self) -> None:
        Workers[Draft](_FLUSHES_AT_ONCE).run(lambda draft: draft.flush(), self._drafts)

    def seal(self, rank: int) -> tuple[str, FileRecord]:
        """The header goes in last, so that nothing can open a file that is not finished."""
        layout, file, destination = self._job.layout, self._files[rank], self._destination
        ending, checksum = file.ending(self.hashes.table[:, rank])
        with self._drafts[rank].open() as write_at:
            write_at(ending, file.data_end)
            write_at(file.header, 0)
        if (name := layout.file_name(self._job.plan, rank, self._index)) == file.name:
            return name, FileRecord(file.size, checksum)
        layout.repack(destination.local_path(file.name), destination.local_path(name))
        record = record_of(destination.local_path(name))
        destination.draft(name, record.size).flush()
        return name, record

    def _forget_damaged_blocks(self) -> None:
        """The journal says what was written. The files may have been changed since."""
        hashes, stored = self.hashes, [self._destination.file(file.name) for file in self._files]

        def check(entry: int) -> None:
            done = hashes.done[hashes.blocks_of(entry)]
            count = len(done) if done.all() else int(done.argmin())
            for rank, file in enumerate(stored if count else ()):
                file.read_once()
                start = self._files[rank].offsets[self._first + entry]
                bounds = self._plan.piece_bounds(rank, entry)[: count + 1]
                found = hash_share(file, start, bounds, workers.check)
                done[:count] &= found == hashes.of_entry(entry)[:count, rank]

        workers: Workers[int] = Workers(thread_count())
        workers.run(check, range(len(self._plan.entries)))

    def _flush_until_done(self) -> None:
        writing = True
        while writing:
            with self._changed:
                self._changed.wait_for(lambda: self._at_risk >= FLUSH_EVERY or not self._writing, 5)
                batch, self._waiting, writing = self._waiting, [], self._writing
            try:
                if batch:
                    self.flush()
                if proved := [n for entry, block, _ in batch for n in self._proved(entry, block)]:
                    self._journal.append(proved)
            except Exception as error:
                self._failure, writing = error, False
            with self._changed:
                self._at_risk -= sum(size for _, _, size in batch)
                self._changed.notify_all()

    def _proved(self, entry: int, block: int) -> range:
        """The blocks that may be journalled once this one is stored."""
        if not self._whole_tensors:
            return range(block, block + 1)
        first, stop = self.hashes.first_block[entry : entry + 2]
        return range(first, stop) if block == stop - 1 else range(0)
