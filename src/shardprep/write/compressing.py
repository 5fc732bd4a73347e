"""Compresses the pieces of a part's files on several threads, and places each file's in order."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np

from shardprep.base.dtypes import Array
from shardprep.base.workers import thread_count
from shardprep.geometry.plan import Plan
from shardprep.layouts.layout import PartFile
from shardprep.shards.compression import HEADER_BYTES, compress, header_of, pieces_in
from shardprep.storage.destination import WriteAt


class _Queue:
    """Pieces wait for the pool in a few buffers, which are reused. One thread at a time adds."""

    def __init__(self, pool: ThreadPoolExecutor, length: int) -> None:
        self._pool, self._length = pool, length
        self._waiting: deque[tuple[Future[None], Array]] = deque()

    def add(self, data: bytes | memoryview, work: Callable[[Array], None]) -> None:
        """Raises what an earlier piece met."""
        buffer = self._oldest() if len(self._waiting) == self._length else None
        if buffer is None or len(buffer) < len(data):
            buffer = np.empty(len(data), np.uint8)
        np.copyto(piece := buffer[: len(data)], np.frombuffer(data, np.uint8))
        self._waiting.append((self._pool.submit(work, piece), buffer))

    def finish(self) -> None:
        while self._waiting:
            self._oldest()

    def _oldest(self) -> Array:
        done, buffer = self._waiting.popleft()
        done.result()
        return buffer


class CompressingFile:
    """Takes an ordinary part's header, each piece that has bytes, and its ending, one to a call."""

    def __init__(self, plan: Plan, part: PartFile, write_at: WriteAt, queue: _Queue) -> None:
        self._part, self._write_at, self._queue = part, write_at, queue
        pieces = pieces_in(plan, part)
        self._coming = ((index, width) for index, (size, width) in enumerate(pieces) if size)
        self._sizes, self._taken = np.zeros(len(pieces), "<u8"), 0
        self._end = Future[int]()  # of the last piece that was taken
        self._end.set_result(HEADER_BYTES)
        self.size = 0  # once it has its ending

    def write(self, data: bytes | memoryview) -> None:
        position, self._taken = self._taken, self._taken + len(data)
        if position == self._part.data_end:
            self._queue.finish()
            end, tables = self._end.result(), self._sizes.tobytes() + data
            self._write_at(tables, end)
            self._write_at(header_of(self._part, end - HEADER_BYTES), 0)
            self.size = end + len(tables)
        elif position:
            start, self._end = self._end, Future()
            self._queue.add(data, partial(self._store, *next(self._coming), start, self._end))

    def _store(
        self, index: int, width: int, start: Future[int], end: Future[int], piece: Array
    ) -> None:
        """The pool takes its tasks in order, so the one that this waits for has begun."""
        try:
            stored = compress(piece, width)
            end.set_result(start.result() + len(stored))
        except BaseException as error:
            end.set_exception(error)
            raise
        self._sizes[index] = len(stored)
        self._write_at(stored.data, start.result())


@contextmanager
def compressing(
    plan: Plan, parts: Sequence[PartFile], writers: Sequence[WriteAt]
) -> Iterator[list[CompressingFile]]:
    with ThreadPoolExecutor(threads := 2 * thread_count()) as pool:
        queue = _Queue(pool, 2 * threads)
        yield [CompressingFile(plan, *one, queue) for one in zip(parts, writers, strict=True)]
