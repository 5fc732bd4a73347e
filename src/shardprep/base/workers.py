"""A few threads that take jobs in order, and all stop when one fails or Ctrl-C is pressed."""

import contextvars
import os
import threading
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

Job = TypeVar("Job")


def thread_count() -> int:
    """Four outrun most disks, and each has buffers of its own. SHARDPREP_THREADS overrides."""
    chosen = os.environ.get("SHARDPREP_THREADS", "")
    return int(chosen) if chosen.isdecimal() and int(chosen) else 4


class Stopped(Exception):
    """Another thread has failed."""


class Workers(Generic[Job]):
    def __init__(self, count: int) -> None:
        self._count = count
        self._lock = threading.Lock()
        self._failures: list[BaseException] = []

    def check(self, *_: object) -> None:
        """Long jobs call this between blocks."""
        if self._failures:
            raise Stopped

    def fail(self, error: BaseException) -> None:
        self._failures.append(error)

    def run(self, work: Callable[[Job], object], jobs: Iterable[Job]) -> None:
        queue = iter(jobs)

        def loop() -> None:
            try:
                while not self._failures:
                    with self._lock:
                        job = next(queue, None)
                    if job is None:
                        return
                    work(job)
            except BaseException as error:
                self.fail(error)

        threads = [
            threading.Thread(target=contextvars.copy_context().run, args=(loop,), daemon=True)
            for _ in range(self._count)
        ]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        except BaseException as interrupt:
            self.fail(interrupt)
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join(timeout=2)  # one that waits on the network stops at its next block
        if self._failures:
            raise self._failures[0]
