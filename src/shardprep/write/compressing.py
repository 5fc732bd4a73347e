"""Compresses the pieces of a part's files on several threads, and writes each file's in order."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from shardprep.base.workers import thread_count
from shardprep.geometry.plan import Plan
from shardprep.layouts.layout import PartFile
from shardprep.shards.compression import HEADER_BYTES, compress, header_of, pieces_in
from shardprep.storage.destination import WriteAt

_MOST_WAITING = 2**25  # bytes, over all the files


class _Queue:
    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self.pool, self._waiting, self._bytes = pool, deque[tuple[Future[int], int]](), 0

    def add(self, written: Future[int], size: int) -> None:
        """Waits while too much is queued, and raises what an earlier piece met."""
        self._waiting.append((written, size))
        self._bytes += size + 2**12  # for its objects
        while self._bytes > _MOST_WAITING:
            written, size = self._waiting.popleft()
            self._bytes -= size + 2**12
            written.result()


class CompressingFile:
    """Takes an ordinary part's header, each piece that has bytes, and its ending, one to a call."""

    def __init__(self, plan: Plan, part: PartFile, write_at: WriteAt, queue: _Queue) -> None:
        self._part, self._write_at, self._queue = part, write_at, queue
        pieces = pieces_in(plan, part)
        self._coming = ((index, width) for index, (size, width) in enumerate(pieces) if size)
        self._sizes, self._taken = np.zeros(len(pieces), "<u8"), 0
        self._end: Future[int] = queue.pool.submit(int, HEADER_BYTES)  # of the last piece
        self.size = 0  # once it has its ending

    def write(self, data: bytes) -> None:
        start, self._taken = self._taken, self._taken + len(data)
        if start == self._part.data_end:
            end, tables = self._end.result(), self._sizes.tobytes() + data
            self._write_at(tables, end)
            self._write_at(header_of(self._part, end - HEADER_BYTES), 0)
            self.size = end + len(tables)
        elif start:
            self._end = self._queue.pool.submit(self._store, data, *next(self._coming), self._end)
            self._queue.add(self._end, len(data))

    def _store(self, piece: bytes, index: int, width: int, before: Future[int]) -> int:
        """The pool takes its tasks in order, so the one that this waits for has begun."""
        stored = compress(piece, width)
        self._write_at(stored, start := before.result())
        self._sizes[index] = len(stored)
        return start + len(stored)


@contextmanager
def compressing(
    plan: Plan, parts: Sequence[PartFile], writers: Sequence[WriteAt]
) -> Iterator[list[CompressingFile]]:
    with ThreadPoolExecutor(2 * thread_count()) as pool:
        queue = _Queue(pool)
        yield [CompressingFile(plan, *one, queue) for one in zip(parts, writers, strict=True)]
