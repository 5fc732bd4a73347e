"""Files behind a network, where each request costs time and one connection is slow."""

import threading
from abc import abstractmethod
from collections import deque
from concurrent.futures import Future
from functools import lru_cache
from typing import NamedTuple

from shardprep.base.workers import in_background
from shardprep.storage.files import Cursor, File
from shardprep.storage.local.file import LocalFile

RANGE_BYTES = 2**22
_WORTH_A_REQUEST = 2**18  # bytes
_MOST_FOR_ONE_CURSOR = 16  # ranges
_spare_ranges = threading.Semaphore(20)  # for the whole process, which bounds its memory


class RangedFile(File):
    def __init__(self, name: str, size: int) -> None:
        super().__init__(name, size)
        self._gathered: list[tuple[int, int]] = []

    @abstractmethod
    def fetch(self, start: int, stop: int) -> memoryview:
        """With one request. The range is not empty."""

    def fetch_soon(self, start: int, stop: int) -> Future[memoryview]:
        return in_background(lambda: self.fetch(start, stop))

    def gather(self, start: int, stop: int) -> None:
        self._gathered.append((start, stop))

    def _open(self, start: int, stop: int) -> Cursor:
        if self.path:  # of a copy that was fetched after this was opened
            return LocalFile(self.path)._open(start, stop)
        for first, last in self._gathered:
            if first <= start < stop <= last:
                return _InMemory(_fetch_gathered(self, first, last), first)
        return self._stream(start, stop)

    def _stream(self, start: int, stop: int) -> Cursor:
        return _PrefetchingCursor(self, start, stop)


class _RangeRequest(NamedTuple):
    start: int
    stop: int
    reply: Future[memoryview]


class _PrefetchingCursor(Cursor):
    """Asks for several ranges at once: one more each time that the reader has to wait."""

    def __init__(self, file: RangedFile, start: int, stop: int) -> None:
        super().__init__(start, stop)
        self._file, self._depth = file, 2
        self._coming: deque[_RangeRequest] = deque()
        self._at, self._data = start, memoryview(b"")

    def read_at(self, offset: int, buffer: memoryview) -> None:
        self.position = offset + len(buffer)
        while buffer:
            if not 0 <= offset - self._at < len(self._data):
                self._data = memoryview(b"")
                self._at, self._data = self._range_with(offset, len(buffer))
            count = min(len(buffer), self._at + len(self._data) - offset)
            buffer[:count] = self._data[offset - self._at :][:count]
            buffer, offset = buffer[count:], offset + count

    def close(self) -> None:
        self._data = memoryview(b"")
        while self._coming:
            self._drop()

    def _range_with(self, offset: int, wanted: int) -> tuple[int, memoryview]:
        coming = self._coming
        while coming and not coming[0].start <= offset < coming[0].stop:
            self._drop()
        if coming or self.stop - offset > RANGE_BYTES:
            self._ask(coming[-1].stop if coming else offset, wanted)
        if not coming:
            size = min(max(wanted, _WORTH_A_REQUEST), RANGE_BYTES)
            return offset, self._file.fetch(offset, min(self.stop, offset + size))
        start, _, reply = coming[0]
        self._depth += not reply.done()
        try:
            return start, reply.result()
        finally:
            self._drop()

    def _ask(self, start: int, wanted: int) -> None:
        most = min(max(self._depth, -(-wanted // RANGE_BYTES)), _MOST_FOR_ONE_CURSOR)
        while start < self.stop and len(self._coming) < most and _spare_ranges.acquire(False):
            stop = min(self.stop, start + RANGE_BYTES)
            self._coming.append(_RangeRequest(start, stop, self._file.fetch_soon(start, stop)))
            start = stop

    def _drop(self) -> None:
        self._coming.popleft().reply.add_done_callback(lambda _: _spare_ranges.release())


class _InMemory(Cursor):
    def __init__(self, data: memoryview, start: int) -> None:
        super().__init__(start, start + len(data))
        self._data, self._start = data, start

    def read_at(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self._data[offset - self._start :][: len(buffer)]

    def close(self) -> None:
        pass


@lru_cache(maxsize=8)
def _fetch_gathered(file: RangedFile, start: int, stop: int) -> memoryview:
    return file.fetch(start, stop)
