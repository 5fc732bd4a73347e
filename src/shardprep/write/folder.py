"""Writes a whole folder: each part gives a receipt, and `commit` makes the folder whole."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from shardprep.base.errors import ShardprepError, needing_extra
from shardprep.base.file_names import JOURNAL, MANIFEST
from shardprep.base.messages import Advance, byte_progress, say
from shardprep.shards.manifest import Receipt
from shardprep.storage.crc import BadCrc, check_rest
from shardprep.storage.destination import Destination, Editable
from shardprep.storage.location import Location
from shardprep.write.job import Job
from shardprep.write.journal import Claim, require_claim
from shardprep.write.part import write_part
from shardprep.write.replacement import Successor
from shardprep.write.takeover import close_up, is_done, is_intact, take_over
from shardprep.write.whole_part import kept_receipt, write_whole_part

# Writes those parts, and gives each one's receipt.
_Writer = Callable[[Job, Destination, Sequence[int], Advance], list[Receipt]]


class Cluster(NamedTuple):
    address: str  # as Ray takes it
    rebuild: Callable[[], Job]  # a module's function with plain arguments, for the workers


def write_folder(
    job: Job,
    destination: Destination,
    sources: Iterable[Location],
    force: bool,
    action: str,
    cluster: Cluster | None = None,
) -> bool:
    """False if the destination holds the job's result already."""
    for source in filter(destination.encloses, sources):
        raise ShardprepError(
            f"{destination.label} is, or contains, the source {source.label}, which shardprep "
            "never changes. Choose another --output."
        )
    with _writer(cluster) as write, destination.held():
        successor = Successor(destination)
        if successor.finish_switch() == job.claim.checksum() and is_intact(job, destination):
            close_up(job, destination)
            return True
        staged = successor.earlier_claim()
        force = force or staged == job.claim  # it was given when that work began
        if not force and is_done(job, destination):
            if staged:
                say(
                    f"Note: {successor.folder.label} holds the unfinished work of a --force. Run "
                    "that command again, or delete that folder."
                )
            return False
        if staged == job.claim or destination.has(MANIFEST):
            _fill(job, successor.folder, successor.begin(job, force), write, action)
            successor.switch(job)
        else:
            _fill(job, destination, take_over(job, destination, force), write, action)
        close_up(job, destination)
    return True


def _fill(job: Job, destination: Destination, resume: bool, write: _Writer, action: str) -> None:
    parts, receipts = range(len(job.plan.parts)), {}
    if resume:
        say(f"Resuming the unfinished work in {destination.label}.")
        receipts = {i: kept for i in parts if (kept := kept_receipt(job, destination, i))}
    left = [index for index in parts if index not in receipts]
    total = sum(map(job.part_bytes, parts))
    with _checking_crcs(job, destination), byte_progress(action, total) as advance:
        advance(sum(map(job.part_bytes, receipts)))
        receipts.update(zip(left, write(job, destination, left, advance), strict=True))
    commit(job, destination, [receipts[index] for index in parts])


def commit(job: Job, destination: Destination, receipts: Sequence[Receipt]) -> None:
    if job.stamp() != job.claim.stamp:
        raise ShardprepError(
            "The source changed while it was being read. Wait until whatever writes it "
            "has finished, then run this again with --force."
        )
    require_claim(destination, job.claim)
    for name, data in job.side_files.items():
        destination.put(name, data)
    checksums = tuple(checksum for receipt in receipts for checksum in receipt.checksums)
    parts = dict(sorted(record for receipt in receipts for record in receipt.files.items()))
    closing = job.closing(Receipt(checksums, job.side_records | parts), job.claim.recipe)
    require_claim(destination, job.claim)
    destination.put(job.closing_name, closing)


@contextmanager
def _checking_crcs(job: Job, destination: Destination) -> Iterator[None]:
    """The wrong bytes may be in blocks that are journalled, so a failure is never resumed."""
    try:
        yield
        check_rest(job.source_files)
    except BadCrc:
        require_claim(destination, job.claim)
        destination.put(JOURNAL, Claim.to_remove(job.claim.files).to_bytes())
        raise


@contextmanager
def _writer(cluster: Cluster | None) -> Iterator[_Writer]:
    if cluster is None:
        yield _write_here
        return
    with needing_extra("ray"):
        from shardprep.write.cluster import connected, write_parts

    def write_there(
        job: Job, destination: Destination, parts: Sequence[int], advance: Advance
    ) -> list[Receipt]:
        write_parts(cluster.rebuild, job, destination, parts, advance)
        return _kept_receipts(job, destination, parts)

    with connected(cluster.address):
        yield write_there


def _write_here(
    job: Job, destination: Destination, parts: Sequence[int], advance: Advance
) -> list[Receipt]:
    if isinstance(destination, Editable) and not job.compressed:
        return [write_part(job, destination, index, advance) for index in parts]
    for index in parts:
        write_whole_part(job, destination, index, advance)
    return _kept_receipts(job, destination, parts)


def _kept_receipts(job: Job, destination: Destination, parts: Sequence[int]) -> list[Receipt]:
    require_claim(destination, job.claim)
    # What a lost reply or a killed worker left. One that only seemed dead can't finish now.
    destination.drop_uploads(job.claim.files, warn=False)
    receipts = list(filter(None, map(partial(kept_receipt, job, destination), parts)))
    if len(receipts) < len(parts):
        require_claim(destination, job.claim)
        raise ShardprepError(
            f"Something else changed files in {destination.label} after they were written. When "
            "it has stopped, run the same command again: it keeps what is right."
        )
    return receipts
