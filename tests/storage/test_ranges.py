"""Reading ahead gives the file's own bytes, with a bounded number of ranges in memory."""

import random
import threading
import time
from contextlib import ExitStack

import pytest

from shardprep.storage import ranges
from shardprep.storage.stream import as_stream

DATA = random.Random(0).randbytes(100_000)


class Remote(ranges.RangedFile):
    def __init__(self, delay=0):
        super().__init__("remote", len(DATA))
        self.delay, self.open, self.most_open = delay, set(), 0

    def fetch(self, start, stop):
        assert 0 <= start < stop <= self.size
        self.open.add(threading.current_thread())
        self.most_open = max(self.most_open, len(self.open))
        time.sleep(self.delay)
        self.open.remove(threading.current_thread())
        return memoryview(DATA)[start:stop]


@pytest.fixture(autouse=True)
def spare(monkeypatch):
    monkeypatch.setattr(ranges, "RANGE_BYTES", 1000)
    monkeypatch.setattr(ranges, "_spare_ranges", spare := threading.Semaphore(6))
    yield
    assert all(spare.acquire(timeout=10) for _ in range(6))  # every one came back


@pytest.mark.parametrize("seed", range(10))
def test_any_reads_through_several_cursors(seed):
    chance, file = random.Random(seed), Remote()
    with ExitStack() as stack:
        cursors = [stack.enter_context(file.cursor(0, file.size)) for _ in range(4)]
        for cursor in chance.choices(cursors, k=100):
            start = chance.choice(
                [cursor.position, cursor.position + 1500, chance.randrange(10**5)]
            )
            buffer = bytearray(len(expected := DATA[start : start + chance.randrange(3000)]))
            cursor.read_at(start, memoryview(buffer))
            assert buffer == expected


def test_a_slow_file_is_read_in_parallel():
    file = Remote(delay=0.02)
    with file.cursor(0, file.size) as cursor:
        for start in range(0, file.size, 500):
            cursor.read_at(start, memoryview(bytearray(500)))
    assert 2 < file.most_open <= 6


def test_as_a_stream():
    stream = as_stream(Remote())
    assert stream.read(512) == DATA[:512] and stream.seek(-10, 2) == len(DATA) - 10
    assert stream.read(99) == DATA[-10:] and stream.seek(0) == 0
    assert stream.read() == DATA and stream.tell() == len(DATA)
