"""Local copies of objects, for programs that read only from a disk."""

import fcntl
import hashlib
import os
import shutil
from contextlib import nullcontext, suppress
from pathlib import Path

import xxhash

from shardprep.base.checksums import file_checksum
from shardprep.base.errors import ShardprepError
from shardprep.base.messages import byte_progress, say
from shardprep.base.sizes import format_size
from shardprep.storage.addresses import StrPath, local_path
from shardprep.storage.cloud.bucket import Object
from shardprep.storage.files import unwritable_cache
from shardprep.storage.ranges import RANGE_BYTES

_WORTH_A_BAR = 10**8  # bytes


def cache_entry(chosen: StrPath | None, kind: str, key: str) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "shardprep")
    root = local_path(chosen or os.environ.get("SHARDPREP_CACHE") or usual)
    return root.absolute() / kind / file_checksum(ascii(key).encode())


def copy_once(file: Object, folder: Path, name: str, is_damaged: bool = False) -> Path:
    """A record beside the copies has each one's version and checksum. Ranks take turns by its lock.

    A damaged copy stays until its successor is whole, since another rank may be opening it.
    """
    path, record = folder / name, folder.with_suffix(".versions") / name
    version = ascii([*file.version]).encode()
    try:
        for parent in (path.parent, record.parent):
            parent.mkdir(parents=True, exist_ok=True)
        with record.open("ab+") as known:
            with suppress(OSError):  # a file system with no locks
                fcntl.flock(known, fcntl.LOCK_EX)
            known.seek(0)
            recorded, _, checksum = known.read().partition(b"\n")
            if recorded != version or not path.is_file():
                path.unlink(missing_ok=True)
            elif is_damaged or checksum != _checksum_of(path):
                say(f"The cached copy of {file.name} is damaged, so it is fetched again.")
            else:
                return path
            partial = record.with_name(f"{record.name}.partial")
            try:
                checksum = _download(file, partial)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            known.truncate(0)
            known.write(version + b"\n" + checksum)
    except OSError as error:
        raise unwritable_cache(file.name, folder, error, "SHARDPREP_CACHE") from None
    return path


def _checksum_of(path: Path) -> bytes | None:
    with suppress(OSError), path.open("rb") as copy:  # a bad sector is damage too
        digest = hashlib.file_digest(copy, xxhash.xxh3_128)
        return digest.hexdigest().encode()
    return None


def _download(file: Object, path: Path) -> bytes:
    """Returns the checksum of what arrived, and not of what the disk made of it."""
    path.unlink(missing_ok=True)
    if file.size > (free := shutil.disk_usage(path.parent).free):
        raise ShardprepError(
            f"A copy of {file.name} takes {format_size(file.size)}, and the disk of {path.parent} "
            f"has {format_size(free)} free. Set SHARDPREP_CACHE to another folder, or use "
            "shardprep.load, which needs no copy of the weights."
        )
    buffer, is_large = memoryview(bytearray(min(file.size, RANGE_BYTES))), file.size > _WORTH_A_BAR
    progress = byte_progress(file.name, file.size) if is_large else nullcontext(lambda _: None)
    checksum = xxhash.xxh3_128()
    with path.open("wb") as copy, file.cursor(0, file.size) as cursor, progress as advance:
        for start in range(0, file.size, RANGE_BYTES):
            cursor.read_at(start, data := buffer[: file.size - start])
            checksum.update(data)
            advance(copy.write(data))
        copy.flush()
        os.fsync(copy.fileno())
    return checksum.hexdigest().encode()
