"""Checks a whole folder against its manifest."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from shardprep.base.dtypes import Array
from shardprep.base.errors import ShardprepError, explaining_os_errors
from shardprep.base.messages import byte_progress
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

    names = [name for rank in ranks for name in manifest.layout.file_names(plan, rank)]
    for name in manifest.layout.strays(plan, folder.names()):
        problems.append(
            f"{folder.label}/{name} is not from this split, and {manifest.layout.engine} would "
            "load it. Remove it."
        )
    for name in manifest.side_files + (names if manifest.layout.is_repacked else []):
        with noting():
            checks.check_whole_file(folder, manifest, name)
    if not manifest.layout.is_repacked:
        with byte_progress("Verifying", sum(manifest.files[n].size for n in names)) as progress:
            for rank in ranks:
                for part in manifest.part_files(rank):
                    with noting():
                        file = checks.check_part_identity(folder, manifest, part)
                        _check_data(manifest, rank, part, file, progress)
    return problems


def _check_data(
    manifest: Manifest, rank: int, part: PartFile, file: File, progress: Callable[[int], None]
) -> None:
    hashes: dict[int, Array] = {}
    workers: Workers[list[int]] = Workers(thread_count())

    def advance(size: int) -> None:
        workers.check()
        progress(size)

    def hash_batch(entries: list[int]) -> None:
        bounds = [checks.piece_bounds(manifest.plan, rank, entry) for entry in entries]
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
