"""Notes and progress bars. They go to stderr; stdout is for results."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from shardprep.base.errors import printable

Advance = Callable[[int], None]  # takes a count of bytes that are done


def say(message: str) -> None:
    tqdm.write(printable(message), file=sys.stderr)


@contextmanager
def byte_progress(action: str, total: int) -> Iterator[Advance]:
    """Yields a function that any thread may call with the bytes it has finished."""
    lock = threading.Lock()

    def advance(count: int) -> None:
        with lock:
            bar.update(count)

    with tqdm(
        desc=action,
        total=total,
        unit="B",
        unit_scale=True,
        mininterval=0.2 if sys.stderr.isatty() else 10,
    ) as bar:
        yield advance
