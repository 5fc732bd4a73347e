"""The fastest way that this installation has to copy bytes and hash them."""

import ctypes
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
import xxhash

from shardprep.base.dtypes import Array

try:
    from shardprep.runtime import _streaming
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
    if BYPASSES_CACHE and (XXH3_ADDRESS or not piece_sizes):
        sizes = np.array(piece_sizes or [len(source)], np.uint64)
        _streaming.copy(target, source, sizes, hashes, XXH3_ADDRESS if piece_sizes else 0)
        return hashes[: len(piece_sizes)]
    if target is not source:
        np.copyto(target, source)
    for index, (start, stop) in enumerate(pairwise(accumulate(piece_sizes, initial=0))):
        # Unlike the one-shot function, this releases the GIL in every release of xxhash.
        hashes[index] = xxhash.xxh3_64(target[start:stop].data).intdigest()
    return hashes[: len(piece_sizes)]
