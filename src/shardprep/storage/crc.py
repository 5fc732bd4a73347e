"""Checks a zip member's CRC-32 from the reads that are made of it anyway, in any order.

A member is checked before its last bytes are handed out, so a resumed split can trust the tensors
that it finished earlier. One that several tensors share has no last reader, and is checked by
`check_rest` if this process did not read all of it.
"""

import threading
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence

from zlib_ng.zlib_ng import crc32, crc32_combine  # ten times as fast as Python's zlib

from shardprep.base.errors import ShardprepError
from shardprep.base.workers import Workers, thread_count
from shardprep.storage.files import Cursor, File, damaged

Run = tuple[int, int, int]  # start and stop in the member, and the CRC of those bytes

DESCRIPTOR = b"PK\x07\x08"  # torch writes this after a member, and then the CRC
IN_DESCRIPTOR = -1  # for a CRC that is yet to be read from there
_LONGEST_PADDING = 2**16  # at a member's end, which no tensor reads
_READ_BYTES = 2**22
_lock = threading.Lock()


class BadCrc(ShardprepError):
    """Whatever was made from the member's earlier bytes is in doubt too."""


def bad_crc(name: str) -> BadCrc:
    return BadCrc(str(damaged(name, "its contents do not match the CRC that was saved with them")))


class ZipMember:
    """`size` bytes at `start()`. Any number of threads can report what they read of them."""

    __slots__ = ("_crc", "_file", "_key", "_runs", "_size", "_start", "is_shared")

    def __init__(self, file: File, key: int, start: Callable[[], int], size: int, crc: int) -> None:
        self._file, self._key, self._start, self._size, self._crc = file, key, start, size, crc
        self._runs: list[Run] = []  # sorted, and no two touch
        self.is_shared = False

    def reach(self, stop: int) -> int:
        """How far a cursor must go that reads up to `stop`."""
        return stop + 8 * (stop == self._size and self._crc == IN_DESCRIPTOR)

    def saw(self, offset: int, data: memoryview, cursor: Cursor) -> None:
        stop = offset + len(data)
        if self.reach(stop) > stop:
            cursor.read_at(self._start() + stop, memoryview(descriptor := bytearray(8)))
            self._read_descriptor(descriptor)
        while self._crc and (gap := self._first_gap(offset, stop)):
            self.add((*gap, crc32(data[gap[0] - offset : gap[1] - offset])))
        if not self._first_gap(0, self._size):
            self.check()

    def reader_ended(self, stop: int) -> None:
        if not self.is_shared and self._size - stop <= _LONGEST_PADDING:
            self.check()

    def check(self, between: Callable[[], None] = lambda: None) -> None:
        """Reads whatever has not been seen."""
        if self._crc == IN_DESCRIPTOR:
            self._read_descriptor(self._file.read(self._start() + self._size, 8))
        while self._crc and (gap := self._first_gap(0, self._size)):
            (first, stop), start = gap, self._start()
            buffer = memoryview(bytearray(min(stop - first, _READ_BYTES)))
            with self._file.cursor(start + first, start + stop) as cursor:
                for offset in range(first, stop, _READ_BYTES):
                    between()
                    cursor.read_at(start + offset, data := buffer[: stop - offset])
                    self.add((offset, offset + len(data), crc32(data)))
        if self._crc and self._runs != [(0, self._size, self._crc)]:
            raise bad_crc(self._file.name)
        if self._size < _READ_BYTES:  # there may be millions, and each is cheap to check again
            self._file.members.pop(self._key, None)

    def add(self, run: Run) -> None:
        """Ignored if another thread has added any of it."""
        (start, stop, crc), runs = run, self._runs
        with _lock:
            first = last = bisect_left(runs, (stop,))
            if first and runs[first - 1][1] > start:
                return
            if first and runs[first - 1][1] == start:
                first -= 1
                start, crc = runs[first][0], crc32_combine(runs[first][2], crc, stop - start)
            if last < len(runs) and runs[last][0] == stop:
                _, end, after = runs[last]
                stop, crc, last = end, crc32_combine(crc, after, end - stop), last + 1
            runs[first:last] = [(start, stop, crc)]

    @property
    def is_due(self) -> bool:
        return self.is_shared or bool(self._runs)

    def take_runs(self) -> list[Run]:
        """While nothing reads it."""
        runs, self._runs = self._runs, []
        return runs

    def _first_gap(self, start: int, stop: int) -> tuple[int, int] | None:
        with _lock:
            after = bisect_left(runs := self._runs, (start + 1,))
            start = max(start, runs[after - 1][1]) if after else start
            stop = min(stop, runs[after][0]) if after < len(runs) else stop
        return (start, stop) if start < stop else None

    def _read_descriptor(self, descriptor: bytes | bytearray) -> None:
        if not descriptor.startswith(DESCRIPTOR):
            raise bad_crc(self._file.name)
        self._crc = int.from_bytes(descriptor[4:], "little")


def member_at(
    file: File, key: int, start: Callable[[], int], size: int, crc: int
) -> ZipMember | None:
    """The same one for all its readers. torch writes a CRC of 0 when told to compute none."""
    if not (crc and size):
        return None
    return file.members.setdefault(key, ZipMember(file, key, start, size, crc))


def check_rest(files: Iterable[File]) -> None:
    """Once all tensors have been read: the members that are shared, or were read in part."""
    members = [member for file in files for member in list(file.members.values())]
    workers: Workers[ZipMember] = Workers(thread_count())
    if due := [member for member in members if member.is_due]:
        workers.run(lambda member: member.check(workers.check), due)


def take_runs(files: Sequence[File]) -> list[tuple[int, int, list[Run]]]:
    """Of shared members, as plain values for `add_runs` in a process that has the same files."""
    return [
        (number, key, member.take_runs())
        for number, file in enumerate(files)
        for key, member in list(file.members.items())
        if member.is_shared
    ]


def add_runs(files: Sequence[File], seen: Iterable[tuple[int, int, list[Run]]]) -> None:
    for number, key, runs in seen:
        if member := files[number].members.get(key):
            for run in runs:
                member.add(run)
