"""Writes that survive a power cut."""

import os
from pathlib import Path

from shardprep.storage.local import page_cache

TEMPORARY = "shardprep.tmp"
_WORTH_A_REQUEST = 2**20  # bytes


def sync(path: Path, release: bool = False) -> None:
    """Flush a file or a folder's listing, whichever descriptor wrote to it."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if release:
            page_cache.release(descriptor)
    finally:
        os.close(descriptor)


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    view = memoryview(data)
    while view:
        count = os.pwrite(descriptor, view, offset)
        view, offset = view[count:], offset + count


def start_flushing(descriptor: int, offset: int, size: int) -> None:
    if size >= _WORTH_A_REQUEST:
        page_cache.release(descriptor, offset, size)


def write_atomically(folder: Path, name: str, data: bytes) -> None:
    """The file is either absent or whole."""
    temporary, path = folder / TEMPORARY, folder / name
    temporary.unlink(missing_ok=True)
    temporary.write_bytes(data)
    sync(temporary)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary.replace(path)
    sync(path.parent)
