"""Makes Ctrl-C and other signals wait while a rank is in the middle of talking to the others."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_THAT_RAISE = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)  # as scripts commonly handle them


class Signals:
    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._waiting: list[int] = []
        self._held = False

    @contextmanager
    def intercepted(self) -> Iterator[None]:
        """Starts held. Python runs handlers in the main thread only, so no other needs this."""
        self.hold()
        self._handlers = {}
        if threading.current_thread() is threading.main_thread():
            for number in _THAT_RAISE:
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self._receive)
        try:
            yield
        finally:
            for intercepted, handler in self._handlers.items():
                if signal.getsignal(intercepted) == self._receive:
                    signal.signal(intercepted, handler)
            self.release()

    def hold(self) -> None:
        self._held = True

    def release(self) -> None:
        """Runs the handlers of the signals that have waited, so it may raise."""
        self._held = False
        while self._waiting:
            number = self._waiting.pop(0)
            self._handlers[number](number, None)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if not self._held:
            self._handlers[number](number, frame)
        elif number not in self._waiting:
            self._waiting.append(number)
