"""A few threads that take tasks in order, and all stop when one fails or Ctrl-C is pressed."""

import contextvars
import os
import threading
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

Task = TypeVar("Task")


def thread_count() -> int:
    """Four outrun most disks, and each has buffers of its own. SHARDPREP_THREADS overrides."""
    chosen = os.environ.get("SHARDPREP_THREADS", "")
    return int(chosen) if chosen.isdecimal() and int(chosen) else 4


class Stopped(Exception):
    """Another thread has failed."""


class Workers(Generic[Task]):
    def __init__(self, count: int) -> None:
        self._count = count
        self._lock = threading.Lock()
        self._failures: list[BaseException] = []

    def check(self, *_: object) -> None:
        """Long tasks call this between blocks."""
        if self._failures:
            raise Stopped

    def fail(self, error: BaseException) -> None:
        self._failures.append(error)

    def run(self, work: Callable[[Task], object], tasks: Iterable[Task]) -> None:
        queue = iter(tasks)

        def loop() -> None:
            try:
                while not self._failures:
                    with self._lock:
                        task = next(queue, None)
                    if task is None:
                        return
                    work(task)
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
