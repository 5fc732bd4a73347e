"""`shardprep pull`."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from shardprep.base import limits
from shardprep.base.checksums import file_checksum
from shardprep.base.errors import ShardprepError, UsageError, explaining_os_errors, some_of
from shardprep.base.file_names import MANIFEST
from shardprep.base.messages import Advance, byte_progress
from shardprep.base.workers import Workers, thread_count
from shardprep.shards.checks import check_size
from shardprep.shards.manifest import Manifest
from shardprep.shards.parsing import read_manifest
from shardprep.shards.verification import chosen_ranks, file_checks
from shardprep.storage.addresses import StrPath, local_path, store_url
from shardprep.storage.files import File
from shardprep.storage.local.destination import OutputFolder
from shardprep.storage.location import Location
from shardprep.storage.opening import open_location
from shardprep.write.journal import read_record

_RECORD, _PARTIAL = ".shardprep.pulled", ".partial"
_AT_ONCE = 2**23  # bytes


class _Pulled(msgspec.Struct):
    manifest: str  # its checksum
    stamps: dict[str, str] = {}  # of the files that have passed their checks


@explaining_os_errors()
def pull(
    shards: StrPath,
    folder: StrPath,
    *,
    ranks: Sequence[int] | None = None,
    weights: bool = True,
    revision: str | None = None,
) -> Path:
    """Copy shards to a folder on this machine, check them, and return it. Run again, it resumes.

    `ranks` limits the weights to those of some stored ranks. Without `weights`, it takes none.
    """
    if store_url(folder):
        raise UsageError(f"pull writes to a folder on this machine, and {folder} is in a bucket.")
    if ranks and not weights:
        raise UsageError("--rank and --no-weights contradict each other. Keep one of them.")
    source = open_location(shards, (MANIFEST,), revision)
    manifest, output = read_manifest(source), OutputFolder(local_path(folder))
    wanted, listed = chosen_ranks(manifest, ranks), source.read(MANIFEST, limits.JSON_BYTES)
    with output.held():
        pulled = _take_over(output, manifest, listed)
        checks = file_checks(output, manifest, wanted if weights else [], lambda _: None)
        stamps = dict(zip(checks, output.stamps(list(checks)), strict=True))
        if left := [n for n in checks if not stamps[n] or stamps[n] != pulled.stamps.get(n)]:
            _pull_files(source, output, manifest, {name: checks[name] for name in left}, pulled)
        if not output.has(MANIFEST):
            output.put(MANIFEST, listed)
    return output.path


def _take_over(output: OutputFolder, manifest: Manifest, listed: bytes) -> _Pulled:
    """The folder must hold these shards, or none of their names."""
    pulled, earlier = _Pulled(file_checksum(listed)), None
    with suppress(msgspec.DecodeError):
        earlier = msgspec.json.decode(read_record(output, _RECORD), type=_Pulled)
    if output.has(MANIFEST):
        is_ours = read_record(output, MANIFEST) == listed
    else:
        is_ours = bool(earlier and earlier.manifest == pulled.manifest)
    present = output.every_name()
    in_the_way = {*present} & {MANIFEST, *manifest.files} if not is_ours else set()
    if in_the_way := in_the_way | {*manifest.layout.strays(manifest.plan, present)}:
        raise ShardprepError(
            f"{output.label} holds {some_of(sorted(in_the_way))}, which are not from these shards. "
            "Delete that folder, or choose another."
        )
    if earlier and earlier.manifest == pulled.manifest:
        return earlier
    output.remove(name + _PARTIAL for name in manifest.files)
    output.put(_RECORD, msgspec.json.encode(pulled))
    return pulled


def _pull_files(
    source: Location,
    output: OutputFolder,
    manifest: Manifest,
    checks: dict[str, Callable[[], None]],
    pulled: _Pulled,
) -> None:
    size = sum(manifest.files[name].size for name in checks)
    output.require_room(size, reclaimed=[*checks, *(name + _PARTIAL for name in checks)])
    workers, lock = Workers[str](thread_count()), threading.Lock()

    def passes(name: str) -> bool:
        with suppress(ShardprepError):
            checks[name]()
            return True
        output.remove([name])
        return False

    def pull_file(name: str) -> None:
        def advance(count: int) -> None:
            workers.check()
            progress(count)

        if output.has(name) and passes(name):
            advance(manifest.files[name].size)
        else:
            # What an earlier run left, or what a cache held, may be the fault: so a second try.
            for attempt in range(2):
                if name in manifest.side_files:  # the Hub need not send ranges of these
                    file = source.whole_file(name)
                else:
                    file = check_size(source, name, manifest.files[name].size)
                _copy(file, output.local_path(name), workers.check if attempt else advance)
                if passes(name):
                    break
                source.refetch(name)
            else:
                raise ShardprepError(
                    f"{source.label}/{name} arrived damaged twice. Run `shardprep verify` on "
                    f"{source.label}, and replace the files that it names."
                )
        with lock:
            pulled.stamps[name] = output.file(name).stamp()
            output.put(_RECORD, msgspec.json.encode(pulled))

    with byte_progress("Pulling", size) as progress:
        workers.run(pull_file, checks)


def _copy(file: File, path: Path, advance: Advance) -> None:
    """It goes on from the end of any partial copy."""
    partial = path.with_name(path.name + _PARTIAL)
    partial.parent.mkdir(parents=True, exist_ok=True)
    with partial.open("ab") as copy:
        advance(done := copy.truncate(min(copy.tell(), file.size)))
        buffer = memoryview(bytearray(min(_AT_ONCE, file.size)))
        with file.cursor(done, file.size) as cursor:
            for start in range(done, file.size, _AT_ONCE):
                cursor.read_at(start, data := buffer[: file.size - start])
                advance(copy.write(data))
        copy.flush()
        os.fsync(copy.fileno())
    partial.replace(path)
