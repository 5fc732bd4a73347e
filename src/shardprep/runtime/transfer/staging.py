"""The host buffers that bytes pass through on their way to a device."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from shardprep.base.dtypes import Array


class Staging:
    """One more buffer than threads, oldest first, so that the GPU has had time to empty it."""

    def __init__(self, device: torch.device, threads: int) -> None:
        self._pinned = device.type == "cuda"
        self._free: deque[tuple[Array, torch.cuda.Event | None]] = deque()
        self._free += [(np.empty(0, np.uint8), None)] * (threads + 1)

    @contextmanager
    def borrow(self, size: int) -> Iterator[Array]:
        """The borrower may leave copies out of the buffer queued on its current stream."""
        buffer, copied = self._free.popleft()
        try:
            if copied:
                copied.synchronize()
            if len(buffer) < size:
                made = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._pinned)
                buffer = made.numpy()
            yield buffer
        finally:
            copied = torch.cuda.current_stream().record_event() if self._pinned else None
            self._free.append((buffer, copied))
