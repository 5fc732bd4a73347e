"""Writes one part from start to end, and each of its files appears only when whole.

This is for a store, a cluster, and compressed parts, whose pieces' places depend on all before.

A part's receipt is kept beside it until the commit. Any number of attempts may run at once, since
one that finds a receipt, or another job's claim, gives up what it has uploaded.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import msgspec

from shardprep.base.messages import Advance
from shardprep.base.workers import Workers
from shardprep.layouts.layout import PartFile
from shardprep.shards.checks import record_of
from shardprep.shards.manifest import FileRecord, Receipt
from shardprep.storage.destination import Destination, UploadBroke, Write
from shardprep.write.compressing import compressing
from shardprep.write.cutting import Hashes, cut_tensors
from shardprep.write.in_order import InOrder
from shardprep.write.job import Job
from shardprep.write.journal import journal_name, read_record, require_claim

T = TypeVar("T")

_NEW_STARTS = 3  # of a part whose upload broke


class _KeptReceipt(msgspec.Struct):
    claim: str
    receipt: Receipt
    stamps: list[str | None]  # of its files, as they were written


class _Overtaken(Exception):
    """Another attempt has finished the part."""


def kept_receipt(job: Job, destination: Destination, index: int) -> Receipt | None:
    """If this job wrote the part, and none of its files has been touched since."""
    with suppress(msgspec.DecodeError):
        data = read_record(destination, journal_name(index))
        kept = msgspec.json.decode(data, type=_KeptReceipt)
        is_ours = kept.claim == job.claim.checksum() and None not in kept.stamps
        if is_ours and kept.stamps == destination.stamps(list(kept.receipt.files)):
            return kept.receipt
    return None


def write_whole_part(job: Job, destination: Destination, index: int, advance: Advance) -> None:
    counts: list[int] = []

    def counting(count: int) -> None:
        counts.append(count)
        advance(count)

    for _ in range(_NEW_STARTS):
        with suppress(UploadBroke):
            return _attempt(job, destination, index, counting)
        counting(-sum(counts))
    _attempt(job, destination, index, advance)


def _attempt(job: Job, destination: Destination, index: int, advance: Advance) -> None:
    def require_turn() -> None:
        require_claim(destination, job.claim)
        if kept_receipt(job, destination, index):
            raise _Overtaken

    layout, plan = job.layout, job.plan
    files = [layout.part_file(plan, rank, index) for rank in range(plan.tp)]
    names = [layout.file_name(plan, rank, index) for rank in range(plan.tp)]
    with suppress(_Overtaken):
        require_turn()
        if job.compressed:
            spools = [destination.spool(name, len(names), require_turn) for name in names]
            with _side_by_side(spools) as writers, compressing(plan, files, writers) as made:
                receipt = _send(job, destination, index, files, [f.write for f in made], advance)
            for name, file in zip(names, made, strict=True):
                receipt.files[name] = receipt.files[name]._replace(size=file.size)
        elif names == [file.name for file in files]:
            with _uploads(destination, {file.name: file.size for file in files}) as writes:
                receipt = _send(job, destination, index, files, writes, advance)
                require_turn()
        else:
            with _repacked(job, destination, index, files, advance) as (checksums, paths):
                receipt = Receipt(checksums, dict(zip(names, map(record_of, paths), strict=True)))
                sizes = {name: record.size for name, record in receipt.files.items()}
                with _uploads(destination, sizes) as writes:
                    for path, write in zip(paths, writes, strict=True):
                        _copy(path, write)
                    require_turn()
        kept = _KeptReceipt(job.claim.checksum(), receipt, destination.stamps(names))
        data = msgspec.json.encode(kept)
        with destination.upload(journal_name(index), len(data)) as write:
            write(data)
            require_claim(destination, job.claim)


def _send(
    job: Job,
    destination: Destination,
    index: int,
    files: Sequence[PartFile],
    writes: Sequence[Write],
    advance: Advance,
) -> Receipt:
    plan, entries = job.plan.part(index), job.plan.parts[index]
    (same_for_all,) = {tuple(file.offsets) for file in files}
    order = [entry - entries.start for entry in same_for_all]
    for source in job.source_files:
        source.read_once()
        source.read_ahead()
    for file, write in zip(files, writes, strict=True):
        write(file.header)
    hashes, sink = Hashes(plan), InOrder(plan, order, writes)
    tensors = job.tensors[entries.start : entries.stop]
    cut_tensors(plan, tensors, hashes, sink, advance, order, destination.spill_folder)
    records = {}
    for rank, (file, write) in enumerate(zip(files, writes, strict=True)):
        ending, checksum = file.ending(hashes.table[:, rank])
        if ending:
            write(ending)
        records[file.name] = FileRecord(file.size, checksum)
    return Receipt(hashes.checksums(), records)


def _uploads(
    destination: Destination, sizes: dict[str, int]
) -> AbstractContextManager[list[Write]]:
    return _side_by_side([destination.upload(*file, len(sizes)) for file in sizes.items()])


@contextmanager
def _side_by_side(files: Sequence[AbstractContextManager[T]]) -> Iterator[list[T]]:
    """They end together, since each takes a while."""
    with ExitStack() as unfinished:
        stacks = [unfinished.enter_context(ExitStack()) for _ in files]
        yield [stack.enter_context(file) for stack, file in zip(stacks, files, strict=True)]
        Workers[ExitStack](min(len(stacks), 8)).run(ExitStack.close, stacks)


@contextmanager
def _repacked(
    job: Job, destination: Destination, index: int, files: Sequence[PartFile], advance: Advance
) -> Iterator[tuple[tuple[str, ...], list[Path]]]:
    """The part's checksums and its files, for a format whose own writer needs a disk."""
    with TemporaryDirectory() as folder:
        paths = [Path(folder, str(rank)) for rank in range(len(files))]
        with ExitStack() as stack:
            opened = [stack.enter_context(path.open("wb")) for path in paths]
            receipt = _send(job, destination, index, files, [f.write for f in opened], advance)
        for path in paths:
            job.layout.repack(path, repacked := path.with_suffix(".new"))
            repacked.replace(path)
        yield receipt.checksums, paths


def _copy(path: Path, write: Write) -> None:
    with path.open("rb") as file:
        while data := file.read(2**22):
            write(data)
