"""Reads ranges of one part, from any thread."""

import mmap
import os
import weakref
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from shardprep.base.dtypes import Array
from shardprep.runtime.transfer.batches import Read
from shardprep.storage.files import File
from shardprep.storage.local import page_cache
from shardprep.storage.local.file import LocalFile


def reader_of(file: File) -> Read:
    return PartReader(file.path) if file.path else partial(_read, file)


def _read(file: File, buffer: Array, offset: int) -> Array:
    if len(buffer):
        with file.cursor(offset, offset + len(buffer)) as cursor:
            cursor.read_at(offset, buffer.data)
    return buffer


class PartReader:
    """Gives views of a mapping, which is faster than `read`, for as long as the part seems cached.

    Then it reads: a mapping answers a failed disk with a signal, where `read` gives an error. The
    file is opened on first use, and is closed and unmapped when the last reference to this goes.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._cold = path, False

    def __call__(self, buffer: Array, offset: int) -> Array:
        stop = offset + len(buffer)
        # The last byte, which also shows that the file is still long enough.
        if not self._cold and not page_cache.is_cached(self._descriptor, stop - 1):
            self._cold = True
        if self._cold or stop > len(self._mapped):
            return _read(LocalFile(self._path), buffer, offset)
        return self._mapped[offset:stop]

    @cached_property
    def _descriptor(self) -> int:
        descriptor = os.open(self._path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    @cached_property
    def _mapped(self) -> Array:
        """Empty if the system will not map the file."""
        with suppress(OSError, ValueError):
            return np.frombuffer(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ), np.uint8)
        return np.empty(0, np.uint8)
