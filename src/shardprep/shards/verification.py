"""Checks a whole folder against its manifest."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from shardprep.base.dtypes import Array
from shardprep.base.errors import ShardprepError, UsageError, explaining_os_errors
from shardprep.base.messages import Advance, byte_progress
from shardprep.base.workers import Workers, thread_count
from shardprep.layouts.layout import PartFile
from shardprep.shards import checks
from shardprep.shards.manifest import Manifest
from shardprep.storage.files import File
from shardprep.storage.location import Location, Unavailable


def bad_files(folder: Location, manifest: Manifest, ranks: Sequence[int]) -> list[str]:
    """A message for each."""
    plan, problems = manifest.plan, []

    @contextmanager
    def noting() -> Iterator[None]:
        try:
            with explaining_os_errors():
                yield
        except Unavailable:
            raise
        except ShardprepError as error:
            problems.append(str(error))

    for name in manifest.layout.strays(plan, folder.names()):
        problems.append(
            f"{folder.label}/{name} is not from this split, and {manifest.layout.engine} would "
            "load it. Remove it."
        )
    size = sum(manifest.files[n].size for r in ranks for n in manifest.layout.file_names(plan, r))
    with byte_progress("Verifying", size) as progress:
        for check in file_checks(folder, manifest, ranks, progress).values():
            with noting():
                check()
    return problems


def chosen_ranks(manifest: Manifest, given: Sequence[int] | None) -> list[int]:
    tp = manifest.plan.tp
    if any(rank not in range(tp) for rank in given or ()):
        raise UsageError(f"These shards have ranks 0 to {tp - 1}. Give --rank one of those.")
    return sorted(set(given or range(tp)))


def file_checks(
    folder: Location, manifest: Manifest, ranks: Sequence[int], progress: Advance
) -> dict[str, Callable[[], None]]:
    """By name, for the side files and those ranks' parts. Each raises if its file is wrong."""

    def check_part(rank: int, index: int, name: str) -> None:
        if manifest.layout.is_repacked:
            checks.check_whole_file(folder, manifest, name)
            return progress(manifest.files[name].size)
        part = manifest.layout.part_file(manifest.plan, rank, index)
        file = checks.check_part_identity(manifest, part, checks.open_part(folder, manifest, part))
        scale = manifest.files[name].size / part.size  # below 1 if it is compressed
        _check_data(manifest, part, file, lambda size: progress(int(size * scale)))

    found = {n: partial(checks.check_whole_file, folder, manifest, n) for n in manifest.side_files}
    return found | {
        name: partial(check_part, rank, index, name)
        for rank in ranks
        for index, name in enumerate(manifest.layout.file_names(manifest.plan, rank))
    }


def _check_data(manifest: Manifest, part: PartFile, file: File, progress: Advance) -> None:
    hashes: dict[int, Array] = {}
    workers: Workers[list[int]] = Workers(thread_count())

    def advance(size: int) -> None:
        workers.check()
        progress(size)

    def hash_batch(entries: list[int]) -> None:
        bounds = [manifest.plan.piece_bounds(part.rank, entry) for entry in entries]
        with file.shared_cursor(
            part.offsets[entries[0]], part.offsets[entries[-1]] + bounds[-1][-1]
        ):
            for entry, pieces in zip(entries, bounds, strict=True):
                hashes[entry] = checks.hash_share(file, part.offsets[entry], pieces, advance)

    batches: dict[int, list[int]] = {}
    for entry, offset in part.offsets.items():
        batches.setdefault(offset // max(2**24, part.size // 16), []).append(entry)
    workers.run(hash_batch, batches.values())
    advance(len(part.header))
    checks.check_part_data(manifest, part, file, hashes)
