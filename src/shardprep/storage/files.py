"""Files that are read by byte range."""

import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import xxhash

from shardprep.base.errors import ShardprepError

if TYPE_CHECKING:
    from shardprep.storage.crc import ZipMember

LONGEST_SKIP = 2**16  # a shorter gap is cheaper to read through than to ask around
LFS_POINTER = b"version https://git-lfs"
_SAMPLES, _SAMPLE_BYTES = 32, 2**13


class Extent(NamedTuple):
    file: "File"
    start: int
    stop: int


def start_of(extent: Extent | None) -> Extent | None:
    """An empty one. Writing follows the source's bytes, so a computed tensor needs a place too."""
    return extent and extent._replace(stop=extent.start)


class Cursor(ABC):
    """Reads forwards, up to `stop`."""

    def __init__(self, start: int, stop: int) -> None:
        self.position, self.stop = start, stop

    @abstractmethod
    def read_at(self, offset: int, buffer: memoryview) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class File(ABC):
    path: Path | None = None  # if it is on this machine

    def __init__(self, name: str, size: int) -> None:
        self.name, self.size = name, size
        self.checksum: str | None = None  # set if its reader proves the contents against this
        self.members: dict[int, ZipMember] = {}  # by offset: the ranges with a CRC of their own
        self._shared = threading.local()

    @abstractmethod
    def _open(self, start: int, stop: int) -> Cursor: ...

    def identity(self) -> str:
        """Equal for copies of the file, and very likely different for any other."""
        return f"{self.name} {self.size}"

    def stamp(self) -> str:
        """Changes whenever the contents may have. Empty if they never do."""
        return ""

    def gather(self, start: int, stop: int) -> None:  # noqa: B027 (optional)
        """A hint that this range will be read in many small pieces, at scattered times."""

    def read_once(self) -> None:  # noqa: B027 (optional)
        """A hint that what is read from now on will not be wanted again."""

    def read_ahead(self) -> None:  # noqa: B027 (optional)
        """A hint that a long range is often all that is being read, and needs all the speed."""

    def read_exactly(self) -> None:  # noqa: B027 (optional)
        """A hint that there are gaps between the ranges that are wanted."""

    @contextmanager
    def shared_cursor(self, start: int, stop: int) -> Iterator[None]:
        """Let this thread's consecutive reads inside the range share one cursor."""
        with closing(self._open(start, min(stop, self.size))) as cursor:
            self._shared.cursor = cursor
            try:
                yield
            finally:
                self._shared.cursor = None

    @contextmanager
    def cursor(self, start: int, stop: int) -> Iterator[Cursor]:
        if stop > self.size:
            raise truncated(self.name)
        shared: Cursor | None = getattr(self._shared, "cursor", None)
        if shared and 0 <= start - shared.position <= LONGEST_SKIP and stop <= shared.stop:
            yield shared
        else:
            with closing(self._open(start, stop)) as cursor:
                yield cursor

    def read(self, start: int, count: int) -> bytes:
        with self.cursor(start, start + count) as cursor:
            buffer = bytearray(count)
            cursor.read_at(start, memoryview(buffer))
        return bytes(buffer)


def sampled_ranges(size: int) -> list[tuple[int, int]]:
    last = max(0, size - _SAMPLE_BYTES)
    starts = (last * index // (_SAMPLES - 1) for index in range(_SAMPLES))
    return [(start, min(size, start + _SAMPLE_BYTES)) for start in starts]


def identity_of(size: int, samples: Iterable[bytes | memoryview]) -> str:
    identity = xxhash.xxh3_128(b"%d" % size)
    for sample in samples:
        identity.update(sample)
    return identity.hexdigest()


def gather_neighbours(extents: Iterable[Extent]) -> None:
    """Small tensors that lie side by side: a request for each would pass the Hub's rate limit."""
    spans_of: dict[File, list[list[int]]] = defaultdict(list)
    for file, start, stop in sorted(extents, key=lambda extent: extent.start):
        spans = spans_of[file]
        if spans and start - spans[-1][1] <= 4096 and stop - spans[-1][0] <= 2**22:
            spans[-1][1] = stop
        else:
            spans.append([start, stop])
    for file, spans in spans_of.items():
        for start, stop in spans:
            file.gather(start, stop)


def truncated(name: str) -> ShardprepError:
    return ShardprepError(f"{name} is truncated. Download or copy it again.")


def damaged(name: str, why: str) -> ShardprepError:
    return ShardprepError(f"{name} is damaged: {why}. Download or copy it again.")


def unwritable_cache(name: str, cache: object, error: OSError, variable: str) -> ShardprepError:
    return ShardprepError(
        f"{name} can't be copied to the cache, {cache}: {error.strerror}. Check that folder's "
        f"space and permissions, or choose another with {variable} (or cache_dir=, in a load)."
    )


def check_limit(name: str, what: str, count: int, limit: int) -> None:
    if count > limit:
        raise ShardprepError(
            f"{name} is refused: its {what} is over the limit of {limit:,}, far above any real "
            "model. It is probably damaged; download or copy it again."
        )


def lfs_pointer(name: str) -> ShardprepError:
    return ShardprepError(
        f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
    )
