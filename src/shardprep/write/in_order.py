"""Lets several threads cut the tensors of files that can only be written from start to end."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import inf

import numpy as np

from shardprep.base.dtypes import WIDTH
from shardprep.base.workers import trim_heaps
from shardprep.geometry.plan import Plan
from shardprep.storage.destination import Write
from shardprep.write.cutting import Put, Sink

MOST_AHEAD = 48 * 10**6  # bytes, over all ranks, past what has been written
_TRIM_EVERY = 2**26  # bytes


class InOrder(Sink):
    """The entry whose turn it is goes straight to the files, and the next few into memory.

    Threads must take the entries in this order. Then the one whose turn it is never waits.
    """

    def __init__(self, plan: Plan, order: Sequence[int], writes: Sequence[Write]) -> None:
        self._writes, self._starts, end = writes, dict[int, int](), 0
        for index in order:
            entry = plan.entries[index]
            if (pieces := entry.pieces(plan.tp)).blocks:
                self._starts[index], end = end, end + sum(pieces.sizes) * WIDTH[entry.dtype]
        self._later = iter(self._starts)
        self._turn, self._written = next(self._later, None), 0
        self._wake_at: float = inf  # when that much is written, a waiting thread can go on
        self._early: dict[int, list[tuple[int, memoryview]]] = defaultdict(list)  # rank and data
        self._closed: set[int] = set()
        self._failure: BaseException | None = None
        self._changed = threading.Condition()

    @contextmanager
    def open(self, entry: int) -> Iterator[Put]:
        position = self._starts[entry]

        def put(rank: int, offset: int, data: memoryview) -> None:
            nonlocal position
            position += len(data)
            with self._changed:
                self._wait(entry, position)
                is_early = entry != self._turn
            if is_early:
                kept = np.array(data).data  # without the lock or the GIL, as new pages are slow
                with self._changed:
                    if entry != self._turn:
                        return self._early[entry].append((rank, kept))
            self._write(rank, data)

        with self._changed:
            self._wait(entry, position)  # before it reads anything
        yield put
        with self._changed:
            self._closed.add(entry)
            if entry != self._turn:
                return
        self._pass_the_turn()

    def abandon(self, error: BaseException) -> None:
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    def _wait(self, entry: int, position: int) -> None:
        while not self._failure and entry != self._turn and position > self._written + MOST_AHEAD:
            self._wake_at = min(self._wake_at, position - MOST_AHEAD)
            self._changed.wait()
        if self._failure:
            raise self._failure

    def _write(self, rank: int, data: memoryview) -> None:
        self._writes[rank](data)
        with self._changed:
            self._written += len(data)
            if self._written >= self._wake_at:  # each thread that wakes takes the GIL
                self._wake_at = inf
                self._changed.notify_all()
        if self._written % _TRIM_EVERY < len(data):
            trim_heaps()

    def _pass_the_turn(self) -> None:
        """Writes what the next entries have put by, as far as one that is still being cut."""
        for entry in self._later:
            while True:
                with self._changed:
                    if not (pieces := self._early.pop(entry, [])[::-1]):
                        if entry in self._closed:
                            break
                        self._turn = entry
                        return self._changed.notify_all()
                while pieces:
                    self._write(*pieces.pop())
