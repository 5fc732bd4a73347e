"""Requests on threads that, unlike a pool's, do not keep an interrupted process alive."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_background(request: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(request())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def interruptibly(request: Callable[[], T]) -> T:
    """For compiled code, which would not see Ctrl-C until its last retry."""
    is_main = threading.current_thread() is threading.main_thread()
    return in_background(request).result() if is_main else request()
