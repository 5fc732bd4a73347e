"""Moves bytes into a rank's tensors on several threads."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
import torch

from shardprep.base.dtypes import NUMPY, Array
from shardprep.base.workers import thread_count
from shardprep.loader import batches
from shardprep.loader.batches import Copy, Packer, Span
from shardprep.loader.copying import copy_bytes
from shardprep.tensors.cast import overflow

TORCH_TYPES: dict[str, torch.dtype] = {
    code: getattr(torch, dtype.name) for code, dtype in NUMPY.items()
}


class Transfer:
    """Its threads end whenever nothing is queued, so one that is abandoned leaves none behind."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._staging = device, Staging(device, thread_count())
        self._packer = Packer()
        self._queue: deque[tuple[list[Span], torch.cuda.Event | None]] = deque()
        self._threads: set[threading.Thread] = set()
        self._most_threads = thread_count()
        self._lock = threading.Lock()  # for the queue and the threads
        self._failures: list[BaseException] = []

    def leave_a_core(self) -> None:
        """Use one thread fewer until `finish`, for a caller that has work of its own meanwhile."""
        self._most_threads = thread_count() - 1

    def reserve(self, size: int) -> None:
        """torch carves the weights out of this freed block, and saves a cudaMalloc for each."""
        if self._device.type == "cuda":
            with suppress(torch.OutOfMemoryError):
                torch.empty(size, dtype=torch.uint8, device=self._device)

    def submit(self, copies: Iterable[Copy]) -> None:
        for copy in copies:
            self._packer.add(copy)
        self._send(self._packer.take_full())

    def finish(self) -> None:
        self._most_threads = thread_count()
        try:
            self._send(self._packer.take_all())
            self._join()
            if self._failures:
                raise self._failures[0]
        finally:
            self.close()

    def close(self) -> None:
        """Abandon whatever has not been copied yet."""
        with self._lock:
            self._queue.clear()
        self._join()
        self._packer = Packer()
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _join(self) -> None:
        with self._lock:
            threads = list(self._threads)
        for thread in threads:
            thread.join()

    def _send(self, ready: list[list[Span]]) -> None:
        # The caller's stream may still have work on the targets: their last use, or the NaNs
        # with which `torch.empty` fills them under deterministic algorithms.
        on_gpu = ready and self._device.type == "cuda"
        allocated = torch.cuda.current_stream(self._device).record_event() if on_gpu else None
        with self._lock:
            self._queue += [(batch, allocated) for batch in ready]
            for _ in range(min(len(self._queue), self._most_threads - len(self._threads))):
                thread = threading.Thread(target=self._work)
                thread.start()
                self._threads.add(thread)

    def _work(self) -> None:
        while job := self._next_job():
            batch, allocated = job
            try:
                if allocated:
                    _own_stream(self._device).wait_event(allocated)
                self._copy(batch)
            except BaseException as error:
                self._failures.append(error)

    def _next_job(self) -> tuple[list[Span], torch.cuda.Event | None] | None:
        with self._lock:
            if self._queue and not self._failures:
                return self._queue.popleft()
            self._threads.remove(threading.current_thread())
            return None

    @torch.inference_mode()
    def _copy(self, batch: list[Span]) -> None:
        with self._staging.borrow(max(batches.BATCH_BYTES, batch[-1].end)) as buffer:
            for span in batch:
                if all(copy.target.is_cpu and not copy.is_cast for copy in span.copies):
                    for copy in span.copies:
                        _read_into(copy.target.view(torch.uint8).numpy(), [copy])
                else:
                    _read_through(buffer[span.at : span.end], span)


def _own_stream(device: torch.device) -> torch.cuda.Stream:
    """A new thread starts on the default stream."""
    if torch.cuda.current_stream(device) == torch.cuda.default_stream(device):
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream())
    return torch.cuda.current_stream(device)


def _read_into(buffer: Array, copies: Sequence[Copy]) -> None:
    """With one read. Neighbours come from one source, so either all are hashed or none."""
    sizes = [size for copy in copies if copy.hashes is not None for size in copy.piece_sizes]
    hashes = copy_bytes(buffer, copies[0].read(buffer, copies[0].offset), sizes)
    for copy in copies:
        if copy.hashes is not None:
            copy.hashes[:], hashes = hashes[: len(copy.hashes)], hashes[len(copy.hashes) :]


def _read_through(buffer: Array, span: Span) -> None:
    _read_into(buffer, span.copies)
    for copy in span.copies:
        size, target = sum(copy.piece_sizes), copy.target
        data, buffer = buffer[:size], buffer[size:]
        if not len(data):
            continue
        stored = torch.frombuffer(data, dtype=copy.dtype)  # unlike a view, keeps the GIL
        if copy.is_cast:
            stored = stored.to(target.device, non_blocking=target.is_cuda)
        target.copy_(stored, non_blocking=target.is_cuda)
        narrowed = copy.is_cast and target.dtype == torch.float16
        if narrowed and (target.isinf() & stored.isfinite()).any():
            raise overflow(copy.name, "F16")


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
