"""Moves bytes into tensors on several threads, through a few pinned buffers.

The threads give up the GIL as seldom as they can: each time that one takes it back, it stalls the
caller, who may be going through an engine's code for thousands of experts.
"""

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby

import numpy as np
import torch
from torch._utils import _unflatten_dense_tensors

from shardprep.base.dtypes import NUMPY, Array
from shardprep.loader import batches
from shardprep.loader.batches import Batch, Copy, Span, pack
from shardprep.loader.copying import copy_bytes
from shardprep.tensors.cast import overflow

TORCH_TYPES: dict[str, torch.dtype] = {
    code: getattr(torch, dtype.name) for code, dtype in NUMPY.items()
}
_LINGER = 0.1  # seconds: starting a thread costs the caller more than waking one
_PACKED_AT_ONCE = 4  # batches: enough to find the neighbours among several files' copies
_MOST_SPENT = 256  # runs of copies. A caller that lets more pile up is only waiting


class Transfer:
    """Its threads end soon after the queue is empty, so one that is abandoned leaves none."""

    def __init__(self, device: torch.device, threads: int) -> None:
        self._device, self._staging = device, _Staging(device, threads)
        self._waiting: list[Copy] = []
        self._waiting_bytes = 0
        # Each job is for one thread, with an event after which its targets may be written.
        self._queue: deque[tuple[Iterable[Batch], torch.cuda.Event | None]] = deque()
        self._threads: set[threading.Thread] = set()
        self._most_threads = self._all_threads = threads
        self._changed = threading.Condition()  # for the queue and the threads
        self._is_joining = False
        self._failures: list[BaseException] = []
        self._closing = False
        # Views of the buffers, for the caller to free. Freeing a tensor gives up the GIL.
        self._spent: deque[Sequence[torch.Tensor]] = deque(maxlen=_MOST_SPENT)

    def leave_a_core(self) -> None:
        """Use one thread fewer until `finish`, for a caller that has work of its own meanwhile."""
        self._most_threads = self._all_threads - 1

    def reserve(self, size: int) -> None:
        """torch carves the weights out of this freed block, and saves a cudaMalloc for each."""
        if self._device.type == "cuda":
            with suppress(torch.OutOfMemoryError):
                torch.empty(size, dtype=torch.uint8, device=self._device)

    def submit(self, copies: Iterable[Copy]) -> None:
        for copy in copies:
            self._waiting.append(copy)
            self._waiting_bytes += copy.size
            if self._waiting_bytes >= _PACKED_AT_ONCE * batches.BATCH_BYTES:
                self._send_waiting()

    def submit_stream(self, copies: Iterable[Copy]) -> None:
        """One thread draws these, and finishes each before it draws the next."""
        self._send([(batch for copy in copies for batch in pack([copy]))])

    def finish(self) -> None:
        """More may be submitted afterwards."""
        self._most_threads = self._all_threads
        try:
            self._send_waiting()
            self._join()
            if self._failures:
                raise self._failures[0]
        finally:
            self.close()

    def close(self) -> None:
        """Abandon whatever has not been copied yet."""
        self._closing = True
        self._join()
        self._queue.clear()
        self._spent.clear()
        self._waiting, self._waiting_bytes, self._closing = [], 0, False
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _join(self) -> None:
        with self._changed:
            threads, self._is_joining = list(self._threads), True
            self._changed.notify_all()
        for thread in threads:
            thread.join()
        self._is_joining = False

    def _send_waiting(self) -> None:
        self._spent.clear()
        ready, self._waiting, self._waiting_bytes = pack(self._waiting), [], 0
        self._send([[batch] for batch in ready])

    def _send(self, jobs: Sequence[Iterable[Batch]]) -> None:
        # The caller's stream may still have work on the targets: their last use, or the NaNs
        # with which `torch.empty` fills them under deterministic algorithms.
        on_gpu = jobs and self._device.type == "cuda"
        allocated = torch.cuda.current_stream(self._device).record_event() if on_gpu else None
        with self._changed:
            self._queue += [(job, allocated) for job in jobs]
            self._changed.notify(len(jobs))
            for _ in range(min(len(self._queue), self._most_threads - len(self._threads))):
                thread = threading.Thread(target=self._work)
                thread.start()
                self._threads.add(thread)

    def _work(self) -> None:
        stream: torch.cuda.Stream | None = None
        while found := self._next_job():
            job, allocated = found
            try:
                if allocated:
                    stream = _own_stream(self._device) if stream is None else stream
                    if not allocated.query():  # unlike a wait, keeps the GIL
                        stream.wait_event(allocated)
                for batch in job:
                    self._copy(batch, stream)
                    if self._failures or self._closing:
                        break
            except BaseException as error:
                self._failures.append(error)

    def _next_job(self) -> tuple[Iterable[Batch], torch.cuda.Event | None] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._is_joining, _LINGER)
            if self._queue and not (self._failures or self._closing):
                return self._queue.popleft()
            self._threads.remove(threading.current_thread())
            return None

    @torch.inference_mode()
    def _copy(self, batch: Batch, stream: torch.cuda.Stream | None) -> None:
        with self._staging.borrow(max(batches.BATCH_BYTES, batch[-1].end), stream) as buffer:
            staged: list[Span] = []  # neighbours in the buffer, whatever their sources
            for span in batch:
                if all(copy.targets[0][0].is_cpu and copy.is_direct for copy in span.copies):
                    for copy in span.copies:
                        _read_into(copy.targets[0][0].view(-1).view(torch.uint8).numpy(), [copy])
                    continue
                _read_into(buffer[span.at : span.end], span.copies)
                if not staged or staged[-1].end != span.at:
                    staged.append(Span(span.at))
                staged[-1].copies += span.copies
                staged[-1].size += span.size
            for span in staged:
                self._spent.append(_to_targets(buffer[span.at : span.end], span.copies))


class _Staging:
    """One more buffer than threads, oldest first, so that the GPU has had time to empty it."""

    def __init__(self, device: torch.device, threads: int) -> None:
        self._pinned = device.type == "cuda"
        self._free: deque[tuple[Array, torch.cuda.Event | None]] = deque()
        for _ in range(threads + 1):
            self._free.append((np.empty(0, np.uint8), torch.cuda.Event() if self._pinned else None))

    @contextmanager
    def borrow(self, size: int, stream: torch.cuda.Stream | None) -> Iterator[Array]:
        """The borrower may leave copies out of the buffer queued on that stream."""
        buffer, copied = self._free.popleft()
        try:
            if copied and not copied.query():
                copied.synchronize()
            if len(buffer) < size:
                made = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._pinned)
                buffer = made.numpy()
            yield buffer
        finally:
            if copied:
                copied.record(stream)
            self._free.append((buffer, copied))


def _own_stream(device: torch.device) -> torch.cuda.Stream:
    """A new thread starts on the default stream."""
    torch.cuda.set_device(device)
    torch.cuda.set_stream(stream := torch.cuda.Stream())
    return stream


def _read_into(buffer: Array, copies: Sequence[Copy]) -> None:
    """With one read. Neighbours come from one source, so either all are hashed or none."""
    sizes = [size for copy in copies if copy.report for size in copy.piece_sizes]
    hashes = copy_bytes(buffer, copies[0].read(buffer, copies[0].offset), sizes)
    for copy in copies:
        if copy.report:
            copy.report(hashes[: len(copy.piece_sizes)])
            hashes = hashes[len(copy.piece_sizes) :]


def _to_targets(buffer: Array, copies: Sequence[Copy]) -> list[torch.Tensor]:
    """Returns the views of the buffer that it made for direct copies."""

    def take(size: int, dtype: torch.dtype) -> torch.Tensor:
        nonlocal buffer
        data, buffer = buffer[:size], buffer[size:]
        return torch.frombuffer(data, dtype=dtype)  # unlike a view, keeps the GIL

    views: list[torch.Tensor] = []
    for (dtype, is_direct), alike in groupby(copies, lambda c: (c.dtype, c.is_direct)):
        if is_direct:
            targets = [copy.targets[0][0] for copy in alike]
            stored = take(sum(target.nbytes for target in targets), dtype)
            values = _unflatten_dense_tensors(stored, targets)  # two calls for them all
            torch._foreach_copy_(targets, values, non_blocking=True)
            views += stored, *values
        else:
            for copy in alike:
                _rearrange(take(copy.size, dtype), copy)
    return views


def _rearrange(stored: torch.Tensor, copy: Copy) -> None:
    """On the device, which casts and rearranges faster."""
    device = copy.targets[0][0].device
    stored = stored.to(device, non_blocking=device.type == "cuda")
    for target, first in copy.targets:
        values = stored.as_strided(target.shape, copy.strides, first)
        target.copy_(values, non_blocking=target.is_cuda)
        is_narrowed = target.dtype == torch.float16 != copy.dtype and copy.dtype.itemsize > 1
        if is_narrowed and (target.isinf() & values.isfinite()).any():
            raise overflow(copy.name, "F16")
