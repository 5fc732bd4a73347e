"""The fastest way that this installation has to read a file's bytes, copy them and hash them."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import accumulate, pairwise

import numpy as np
import xxhash

from shardprep.base.dtypes import Array
from shardprep.storage.files import File
from shardprep.storage.local import page_cache

# Gives a source's bytes from an offset on, as many as the buffer holds: in that buffer, or as a
# view of memory that has them already.
Read = Callable[[Array, int], Array]

try:
    from shardprep.loader import _streaming
except ImportError:  # installed without a C compiler, or not x86-64 with AVX2
    BYPASSES_CACHE = False
else:
    BYPASSES_CACHE = True


def _address_of_xxh3() -> int:
    """Of the C function inside xxhash's own module, or 0 if that build does not export it."""
    library = ctypes.CDLL(xxhash._xxhash.__file__)  # type: ignore[attr-defined]
    for name in ("XXH3_64bits_dispatch", "XXH3_64bits"):  # the first picks the widest vectors
        if function := getattr(library, name, None):
            return ctypes.cast(function, ctypes.c_void_p).value or 0
    return 0


XXH3_ADDRESS = _address_of_xxh3() if BYPASSES_CACHE else 0


def copy_bytes(target: Array, source: Array, piece_sizes: Sequence[int] = ()) -> Array:
    """Returns the hashes of the pieces, if the source is divided into any. It may be the target."""
    hashes = np.zeros(len(piece_sizes) or 1, np.uint64)
    if BYPASSES_CACHE and (XXH3_ADDRESS if piece_sizes else target is not source):
        sizes = np.array(piece_sizes or [len(source)], np.uint64)
        _streaming.copy(target, source, sizes, hashes, XXH3_ADDRESS if piece_sizes else 0)
        return hashes[: len(piece_sizes)]
    if target is not source:
        np.copyto(target, source)
    for index, (start, stop) in enumerate(pairwise(accumulate(piece_sizes, initial=0))):
        # Unlike the one-shot function, this releases the GIL in every release of xxhash.
        hashes[index] = xxhash.xxh3_64(target[start:stop].data).intdigest()
    return hashes[: len(piece_sizes)]


def view_of(data: Array) -> Read:
    return lambda buffer, offset: data[offset : offset + len(buffer)]


def reader_of(file: File) -> Read:
    return MappedFile(file) if file.path else partial(_read, file)


def _read(file: File, buffer: Array, offset: int) -> Array:
    if len(buffer):
        with file.cursor(offset, offset + len(buffer)) as cursor:
            cursor.read_at(offset, buffer.data)
    return buffer


class MappedFile:
    """Gives views of a mapping, which is faster than `read`, for as long as the file seems cached.

    Then it reads: a mapping answers a failed disk with a signal, where `read` gives an error. The
    file is opened on first use, and is closed and unmapped when the last reference to this goes.
    """

    def __init__(self, file: File) -> None:
        self._file, self._cold = file, False

    def __call__(self, buffer: Array, offset: int) -> Array:
        stop = offset + len(buffer)
        # The last byte, which also shows that the file is still long enough.
        if not self._cold and not page_cache.is_cached(self._descriptor, stop - 1):
            self._cold = True
        if self._cold or stop > len(self._mapped):
            return _read(self._file, buffer, offset)
        return self._mapped[offset:stop]

    @cached_property
    def _descriptor(self) -> int:
        assert self._file.path
        descriptor = os.open(self._file.path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    @cached_property
    def _mapped(self) -> Array:
        """Empty if the system will not map the file."""
        with suppress(OSError, ValueError):
            return np.frombuffer(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ), np.uint8)
        return np.empty(0, np.uint8)
