"""Writes a whole folder: each part gives a receipt, and `commit` makes the folder whole."""

from collections.abc import Iterable, Sequence

from shardprep.base.errors import ShardprepError
from shardprep.base.messages import byte_progress, say
from shardprep.shards.manifest import Receipt
from shardprep.storage.destination import Destination
from shardprep.storage.location import Location
from shardprep.write.job import Job
from shardprep.write.part import write_part
from shardprep.write.takeover import close_up, is_done, take_over


def write_folder(
    job: Job, destination: Destination, sources: Iterable[Location], force: bool, action: str
) -> bool:
    """False if the destination holds the job's result already."""
    for source in filter(destination.encloses, sources):
        raise ShardprepError(
            f"{destination.label} is, or contains, the source {source.label}, which shardprep "
            "never changes. Choose another --output."
        )
    with destination.held():
        if not force and is_done(job, destination):
            return False
        if take_over(job, destination, force):
            say(f"Resuming the unfinished work in {destination.label}.")
        with byte_progress(action, sum(tensor.nbytes for tensor in job.tensors)) as advance:
            parts = range(len(job.plan.parts))
            receipts = [write_part(job, destination, index, advance) for index in parts]
        commit(job, destination, receipts)
    return True


def commit(job: Job, destination: Destination, receipts: Sequence[Receipt]) -> None:
    if job.stamp() != job.claim.stamp:
        raise ShardprepError(
            "The source changed while it was being read. Wait until whatever writes it "
            "has finished, then run this again with --force."
        )
    for name, data in job.side_files.items():
        destination.put(name, data)
    checksums = tuple(checksum for receipt in receipts for checksum in receipt.checksums)
    parts = dict(sorted(record for receipt in receipts for record in receipt.files.items()))
    whole = Receipt(checksums, job.side_records | parts)
    destination.put(job.closing_name, job.closing(whole, job.claim.recipe))
    close_up(job, destination)
