"""Timing, memory, the page cache, and the table of results."""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

SHARDPREP = [sys.executable, "-m", "shardprep"]

# A child starts with its parent's peak RSS on record, so a small process starts the command.
_WATCHER = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[2:])
open(sys.argv[1], "w").write(str(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss))
sys.exit(status)
"""


def files_of(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def size_of(folder):
    return sum(path.stat().st_size for path in files_of(folder))


def read_all(folder, threads=4):
    """A plain parallel read. It also warms the page cache."""

    def read(span):
        buffer = bytearray(2**22)
        with span[0].open("rb", buffering=0) as file:
            file.seek(span[1])
            for _ in range(2**28 // len(buffer)):
                file.readinto(buffer)

    spans = [(p, start) for p in files_of(folder) for start in range(0, p.stat().st_size, 2**28)]
    started = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, spans))
    return time.perf_counter() - started


def evict(folder):
    os.sync()
    for path in files_of(folder):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def set_cache(folder, state):
    os.sync()
    if state == "warm":
        read_all(folder)
    else:
        evict(folder)
        _touch_memory(size_of(folder))


def _touch_memory(size):
    """A virtual machine may give free pages back to its host, and be slow to get them again.

    Without this, a cold read is faster if the eviction before it had something to free.
    """
    pages = np.empty(min(size, psutil.virtual_memory().available // 2), np.uint8)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda part: part.fill(1), np.array_split(pages, os.cpu_count())))


def timed(command):
    """Seconds, with the `sync` that follows, and the largest process's peak RSS in MB."""
    with tempfile.NamedTemporaryFile("r") as report:
        watched = [sys.executable, "-S", "-c", _WATCHER, report.name, *map(str, command)]
        started = time.perf_counter()
        result = subprocess.run(watched, capture_output=True, text=True)
        os.sync()
        seconds = time.perf_counter() - started
        if result.returncode:
            sys.exit(f"{command} failed:\n{result.stderr[-3000:]}")
        return seconds, int(report.read()) * 1024 / 1e6


class HostMemory:
    """The growth of this process's private memory, in GB, sampled while the block runs."""

    def __enter__(self):
        self._start = self._peak = self._private()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._done.set()
        self._thread.join()
        self.growth = (max(self._peak, self._private()) - self._start) / 1e9

    def _watch(self):
        while not self._done.wait(0.02):
            self._peak = max(self._peak, self._private())

    @staticmethod
    def _private():
        with open("/proc/self/status") as status:
            lines = [line.split() for line in status if line.startswith(("RssAnon", "RssShmem"))]
        return sum(1024 * int(line[1]) for line in lines)


def in_shuffled_rounds(labels, rounds):
    """So that no contender always inherits the same one's leftovers in the disk and the cache."""
    shuffler = random.Random(0)
    for turn in range(rounds):
        for label in shuffler.sample(list(labels), len(labels)):
            yield turn, label


def print_progress(cache, label, *seconds):
    print(f"{cache} {label}:", *(f"{value:.2f} s" for value in seconds), file=sys.stderr)


def spread(values):
    return f"{statistics.median(values):.2f} ({min(values):.2f}-{max(values):.2f})"


def print_table(title, header, rows):
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
