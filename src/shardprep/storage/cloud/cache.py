"""Local copies of objects, for programs that read only from a disk."""

import fcntl
import os
import shutil
from contextlib import nullcontext, suppress
from pathlib import Path

from shardprep.base.checksums import file_checksum
from shardprep.base.errors import ShardprepError
from shardprep.base.messages import byte_progress
from shardprep.base.sizes import format_size
from shardprep.storage.addresses import StrPath, local_path
from shardprep.storage.cloud.file import Object
from shardprep.storage.ranges import RANGE_BYTES

_WORTH_A_BAR = 10**8  # bytes


def cache_entry(chosen: StrPath | None, kind: str, key: str) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "shardprep")
    root = local_path(chosen or os.environ.get("SHARDPREP_CACHE") or usual)
    return root.absolute() / kind / file_checksum(ascii(key).encode())


def copy_once(file: Object, folder: Path, name: str) -> Path:
    """A record beside the copies says which version each is. Ranks take turns by locking it."""
    path, record = folder / name, folder.with_suffix(".versions") / name
    for parent in (path.parent, record.parent):
        parent.mkdir(parents=True, exist_ok=True)
    with record.open("a+") as known:
        with suppress(OSError):  # a file system with no locks
            fcntl.flock(known, fcntl.LOCK_EX)
        known.seek(0)
        if not (path.is_file() and known.read() == _description(file, path)):
            path.unlink(missing_ok=True)
            _download(file, partial := record.with_name(f"{record.name}.partial"))
            partial.replace(path)
            known.truncate(0)
            known.write(_description(file, path))
    return path


def _description(file: Object, copy: Path) -> str:
    return ascii([*file.version, copy.stat().st_size, copy.stat().st_mtime_ns])


def _download(file: Object, path: Path) -> None:
    path.unlink(missing_ok=True)
    if file.size > (free := shutil.disk_usage(path.parent).free):
        raise ShardprepError(
            f"A copy of {file.name} takes {format_size(file.size)}, and the disk of {path.parent} "
            f"has {format_size(free)} free. Set SHARDPREP_CACHE to another folder, or use "
            "shardprep.load, which needs no copy of the weights."
        )
    buffer, is_large = memoryview(bytearray(min(file.size, RANGE_BYTES))), file.size > _WORTH_A_BAR
    progress = byte_progress(file.name, file.size) if is_large else nullcontext(lambda _: None)
    with path.open("wb") as copy, file.cursor(0, file.size) as cursor, progress as advance:
        for start in range(0, file.size, RANGE_BYTES):
            cursor.read_at(start, data := buffer[: file.size - start])
            advance(copy.write(data))
        copy.flush()
        os.fsync(copy.fileno())
