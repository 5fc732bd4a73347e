"""Judges what the destination holds already, and never harms what shardprep did not write."""

import re
from contextlib import suppress

from shardprep.base.checksums import file_checksum
from shardprep.base.errors import ShardprepError, some_of
from shardprep.base.file_names import JOURNAL, MANIFEST, SUCCESSOR
from shardprep.base.messages import say
from shardprep.layouts import is_part_name
from shardprep.shards.manifest import FORMAT, Manifest
from shardprep.shards.parsing import read_manifest
from shardprep.shards.side_files import is_side_file
from shardprep.shards.verification import bad_files
from shardprep.storage.destination import Destination, Editable
from shardprep.storage.location import Unavailable
from shardprep.write.cutting import differing
from shardprep.write.job import Job
from shardprep.write.journal import Claim, read_claim

_CLUTTER = re.compile(r"\..*|lost\+found|Thumbs\.db|desktop\.ini|shardprep\.(.*tmp|next)")
_OTHER_WORK = "shardprep's work for a different or changed source, or other options"
_OLDER_WORK = "shards from another source, other options or an earlier release"


def is_done(job: Job, destination: Destination) -> bool:
    """Whether it holds this job's result, whichever release wrote it and from where."""
    if not destination.has(MANIFEST) or job.layout.strays(job.plan, destination.every_name()):
        return False
    if destination.recall() == _state(job, destination):
        return True
    manifest = _finished_shards(destination)
    wanted = job.layout.name, job.plan, job.compressed
    if manifest is None or (manifest.layout.name, manifest.plan, manifest.compressed) != wanted:
        return False
    if job.side_records != {name: manifest.files[name] for name in manifest.side_files}:
        return False
    is_known = manifest.recipe == job.claim.recipe and not job.claim.stamp
    if not is_known and differing(manifest, job.tensors, first_only=True):
        return False
    if bad_files(destination, manifest, range(job.plan.tp)):
        raise _occupied(destination, "these shards, but some files are missing or changed")
    with suppress(OSError):  # it may be read-only
        close_up(job, destination)
    return True


def is_intact(job: Job, destination: Destination) -> bool:
    """For a folder that this job has finished. A merged one has no checksums to go by."""
    if job.closing_name != MANIFEST:
        return True
    manifest = _finished_shards(destination)
    if manifest is None or manifest.recipe != job.claim.recipe:
        return False
    return not bad_files(destination, manifest, range(job.plan.tp))


def take_over(job: Job, destination: Destination, force: bool) -> bool:
    """Make room for the job where no shards are finished. True if an earlier attempt is resumed."""
    claim, earlier = job.claim, read_claim(destination)
    ours = replaceable(job, destination, force)
    if staged := staged_files(destination):
        if not force:
            raise _occupied(destination, _OTHER_WORK)
        ours += staged
    destination.require_room(room_for(job, destination), reclaimed={*ours})
    if earlier:
        destination.drop_uploads(earlier.files)
    if earlier == claim:
        return True
    if earlier and (earlier.recipe, earlier.release) == (claim.recipe, claim.release):
        say("The source's files were moved or touched since, so the unfinished work is redone.")
    if ours:
        destination.put(JOURNAL, Claim.to_remove(ours).to_bytes())
        destination.remove(ours)
    destination.put(JOURNAL, claim.to_bytes())
    return False


def replaceable(job: Job, destination: Destination, force: bool) -> list[str]:
    """The files that shardprep wrote here. Raises if the job may not take their place."""
    claim, earlier = job.claim, read_claim(destination)
    ours, obstacle = _earlier_work(claim, earlier, destination)
    if ours is None:
        tops = {name.partition("/")[0] for name in destination.every_name()}
        others = {name for name in tops if not _CLUTTER.fullmatch(name)}
    else:
        ours += earlier.files if earlier else []
        present = {*destination.every_name()}
        in_the_way = present & {*claim.files} | {*job.layout.strays(job.plan, present)}
        others = in_the_way - {*ours, MANIFEST}
    if others:
        raise ShardprepError(
            f"{destination.label} holds {some_of(sorted(others))}, which shardprep has no record "
            "of writing and will not replace, even with --force. Choose another --output."
        )
    if obstacle and not force:
        raise _occupied(destination, obstacle)
    return [name for name in ours or () if name.partition("/")[0] != SUCCESSOR]


def staged_files(destination: Destination) -> list[str]:
    """All that is in that subfolder is shardprep's."""
    return [name for name in destination.every_name() if name.startswith(f"{SUCCESSOR}/")]


def room_for(job: Job, destination: Destination) -> int:
    """In bytes. On a disk, a part that is repacked also stays as it was written, until the end."""
    parts = sum(job.plan.rank_bytes()) + 256 * job.plan.tp * len(job.plan.entries)  # with headers
    copies = 2 if job.layout.is_repacked and isinstance(destination, Editable) else 1
    return copies * parts + sum(map(len, job.side_files.values()))


def close_up(job: Job, destination: Destination) -> None:
    """For a folder that is right. The memo spares the next run from reading everything."""
    destination.remove([*job.working_files, JOURNAL])
    destination.remember(_state(job, destination))


def _state(job: Job, destination: Destination) -> bytes:
    """Changes if the source or any file here is touched."""
    stamps = destination.stamps(job.claim.files)
    return file_checksum(job.claim.to_bytes() + ascii(stamps).encode()).encode()


def _finished_shards(destination: Destination) -> Manifest | None:
    try:
        return read_manifest(destination) if destination.has(MANIFEST) else None
    except Unavailable:
        raise
    except ShardprepError:
        return None


def _earlier_work(
    claim: Claim, earlier: Claim | None, destination: Destination
) -> tuple[list[str] | None, str | None]:
    """The files that shardprep wrote here, if any, and why replacing them needs --force."""
    if destination.has(MANIFEST):
        if manifest := _finished_shards(destination):
            return list(manifest.files), _OLDER_WORK if manifest.format < FORMAT else _OTHER_WORK
        damage = f"shards whose {MANIFEST} is damaged or of a later release"
        return _recognised(claim, destination), damage
    if earlier is None:
        if not destination.has(JOURNAL):
            return None, None
        return _recognised(claim, destination), f"unfinished work whose {JOURNAL} is damaged"
    if not earlier.recipe:
        return [], None
    if earlier.release != claim.release:
        return [], "the unfinished work of another release of shardprep"
    if earlier.recipe != claim.recipe:
        return [], _OTHER_WORK
    return [], None


def _recognised(claim: Claim, destination: Destination) -> list[str]:
    """With no list to go by: every file that has a name of the kind that shardprep writes."""
    claimed = set(claim.files)
    return [
        name
        for name in destination.every_name()
        if name in claimed
        or is_part_name(name)
        or is_side_file(name)
        or name.startswith(f"{JOURNAL}.")
    ]


def _occupied(destination: Destination, obstacle: str) -> ShardprepError:
    return ShardprepError(
        f"{destination.label} holds {obstacle}. Add --force to replace it, or choose another "
        "--output."
    )
