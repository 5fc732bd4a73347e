"""Files that are read by byte range."""

import os
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import xxhash

from shardprep.base.errors import ShardprepError
from shardprep.storage.local import page_cache

LONGEST_SKIP = 2**16  # a shorter gap is cheaper to read through than to ask around
_WORTH_RELEASING = 2**23  # bytes; above the spans that a strided tensor reads again for each row
_RELEASE_EVERY = 2**25
_SAMPLES, _SAMPLE_BYTES = 32, 2**13


class Extent(NamedTuple):
    file: "File"
    start: int
    stop: int


class Cursor(ABC):
    """Reads forwards, up to `stop`."""

    def __init__(self, start: int, stop: int) -> None:
        self.position, self.stop = start, stop

    @abstractmethod
    def read_at(self, offset: int, buffer: memoryview) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class File(ABC):
    def __init__(self, name: str, size: int) -> None:
        self.name, self.size = name, size
        self.checksum: str | None = None  # set if its reader proves the contents against this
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


class LocalFile(File):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path), path.stat().st_size)
        self.path, self._read_once = path, False

    def read_once(self) -> None:
        self._read_once = True

    def identity(self) -> str:
        samples = xxhash.xxh3_128(b"%d" % self.size)
        last = max(0, self.size - _SAMPLE_BYTES)
        with self.path.open("rb", buffering=0) as file:
            for index in range(_SAMPLES):
                file.seek(last * index // (_SAMPLES - 1))
                samples.update(file.read(_SAMPLE_BYTES))
        return samples.hexdigest()

    def stamp(self) -> str:
        status = self.path.stat()  # no tool can set the last of these back
        return ascii([self.path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns])

    def _open(self, start: int, stop: int) -> Cursor:
        passing = self._read_once and stop - start >= _WORTH_RELEASING
        return (_PassingCursor if passing else _LocalCursor)(self.path, start, stop)


class _LocalCursor(Cursor):
    def __init__(self, path: Path, start: int, stop: int) -> None:
        super().__init__(start, stop)
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        page_cache.read_ahead(self._descriptor)

    def read_at(self, offset: int, buffer: memoryview) -> None:
        self.position = offset + len(buffer)
        while buffer:
            count = os.preadv(self._descriptor, [buffer], offset)
            if not count:
                raise truncated(str(self._path))
            buffer, offset = buffer[count:], offset + count

    def close(self) -> None:
        os.close(self._descriptor)


class _PassingCursor(_LocalCursor):
    """Leaves the page cache as it found it: a range that had to come from the disk is released."""

    def __init__(self, path: Path, start: int, stop: int) -> None:
        super().__init__(path, start, stop)
        self._start = self._released = start
        # The middle, since reads of the neighbouring ranges spill over both ends.
        self._from_disk = page_cache.is_cached(self._descriptor, (start + stop) // 2) is False

    def read_at(self, offset: int, buffer: memoryview) -> None:
        super().read_at(offset, buffer)
        if self.position - self._released >= _RELEASE_EVERY:
            self._release()

    def close(self) -> None:
        self._release()
        super().close()

    def _release(self) -> None:
        # From the start each time: the kernel spares a large page that a range covers in part.
        if self._from_disk and self.position > self._start:
            page_cache.release(self._descriptor, self._start, self.position - self._start)
        self._released = self.position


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


def too_large(name: str, what: str, limit: int) -> ShardprepError:
    return ShardprepError(
        f"{name} is refused: {what} is over the limit of {limit:,}, far above any real model. "
        "It is probably damaged; download or copy it again."
    )
