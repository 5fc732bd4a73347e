"""A file on this machine."""

import os
from collections.abc import Callable
from pathlib import Path

from shardprep.storage.files import Cursor, File, identity_of, sampled_ranges, truncated
from shardprep.storage.local import page_cache

_WORTH_RELEASING = 2**23  # bytes; above the spans that a strided tensor reads again for each row
_RELEASE_EVERY = 2**25


class LocalFile(File):
    path: Path

    def __init__(self, path: Path) -> None:
        super().__init__(str(path), path.stat().st_size)
        self.path, self._read_once, self._exactly = path, False, False

    def read_once(self) -> None:
        self._read_once = True

    def read_exactly(self) -> None:
        self._exactly = True

    def identity(self) -> str:
        with self.path.open("rb", buffering=0) as file:
            ranges = sampled_ranges(self.size)
            return identity_of(self.size, (os.pread(file.fileno(), b - a, a) for a, b in ranges))

    def stamp(self) -> str:
        status = self.path.stat()  # no tool can set the last of these back
        return ascii([self.path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns])

    def _open(self, start: int, stop: int) -> Cursor:
        passing = self._read_once and stop - start >= _WORTH_RELEASING
        if passing:
            return _PassingCursor(self.path, start, stop)
        return _LocalCursor(self.path, start, stop, self._exactly)


class LocalCopy(LocalFile):
    """Of a file elsewhere, whose stamp it has."""

    def __init__(self, path: Path, stamp: Callable[[], str]) -> None:
        super().__init__(path)
        self._stamp = stamp

    def stamp(self) -> str:
        return self._stamp()


class _LocalCursor(Cursor):
    def __init__(self, path: Path, start: int, stop: int, exactly: bool = False) -> None:
        super().__init__(start, stop)
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        (page_cache.read_exactly if exactly else page_cache.read_ahead)(self._descriptor)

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
        # Away from the ends, which the neighbours' reads spill over. And in three places, since
        # asking starts a read, which may end before the answer.
        places = (start + (stop - start) * quarter // 4 for quarter in (2, 1, 3))
        self._from_disk = any(page_cache.is_cached(self._descriptor, at) is False for at in places)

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
