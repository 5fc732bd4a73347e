"""Moves bytes into a rank's tensors on several threads, through a few small pinned buffers."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from shardprep.dtypes import Array
from shardprep.views.cast import overflow
from shardprep.write.workers import thread_count

CHUNK_BYTES = 2**24

# Fills a byte array from a tensor's stored data, given the piece's index and byte offset.
Fill = Callable[[Array, int, int], None]


class _Piece(NamedTuple):
    name: str
    dtype: torch.dtype  # as stored
    target: Tensor
    fill: Fill
    number: int
    offset: int
    staged: slice  # its bytes in the staging buffer


class _Lane(threading.local):
    """A thread's stream and two buffers: one fills while the other is on its way to the GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: list[tuple[Tensor, torch.cuda.Event | None]] = []

    def start(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            torch.cuda.set_stream(torch.cuda.Stream())

    def take(self, size: int) -> Tensor:
        if len(self._buffers) == 2:
            buffer, copied = self._buffers.pop(0)
            if copied:
                copied.synchronize()
            if len(buffer) >= size:
                return buffer
        pinned, size = self._device.type == "cuda", max(size, CHUNK_BYTES)
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)

    def give_back(self, buffer: Tensor) -> None:
        copied = torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None
        self._buffers.append((buffer, copied))


class Transfer:
    def __init__(self, device: torch.device) -> None:
        self._device, self._lane = device, _Lane(device)
        self._pool = ThreadPoolExecutor(thread_count(), initializer=self._lane.start)
        self._batch: list[_Piece] = []
        self._pending: list[Future[None]] = []
        self._caller_is_idle = threading.Event()
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # memory that we are handed may still have work queued

    def leave_a_core(self) -> None:
        """Rest one thread until `finish`, for a caller that has work of its own meanwhile."""
        self._pool.submit(self._caller_is_idle.wait)

    def reserve(self, size: int) -> None:
        """torch carves the weights out of this freed block, and saves a cudaMalloc for each."""
        if self._device.type == "cuda":
            with suppress(torch.OutOfMemoryError):
                torch.empty(size, dtype=torch.uint8, device=self._device)

    def submit(
        self,
        name: str,
        dtype: torch.dtype,
        target: Tensor,
        fill: Fill,
        bounds: Sequence[int] | None,
    ) -> None:
        """`bounds` are the byte offsets at which to divide the data, or None if any will do."""
        width = dtype.itemsize
        size = target.numel() * width
        spans = pairwise(bounds or [*range(0, size, CHUNK_BYTES), size])
        for number, (start, stop) in enumerate(spans):
            at = -(-self._batch[-1].staged.stop // 64) * 64 if self._batch else 0
            if at + stop - start > CHUNK_BYTES:
                self._flush()
                at = 0
            piece, staged = target[start // width : stop // width], slice(at, at + stop - start)
            self._batch.append(_Piece(name, dtype, piece, fill, number, start, staged))

    def finish(self) -> None:
        self._caller_is_idle.set()
        try:
            self._flush()
            for future in self._pending:
                future.result()
        finally:
            self.close()

    def close(self) -> None:
        """Abandon whatever has not been copied yet."""
        self._caller_is_idle.set()
        self._pool.shutdown(cancel_futures=True)
        self._batch, self._pending = [], []
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _flush(self) -> None:
        if self._batch:
            self._pending.append(self._pool.submit(self._copy, self._batch))
            self._batch = []

    @torch.inference_mode()
    def _copy(self, batch: list[_Piece]) -> None:
        buffer = self._lane.take(batch[-1].staged.stop)
        host, ahead = buffer.numpy(), self._device.type == "cuda"
        for name, dtype, target, fill, number, offset, staged in batch:
            if target.is_cpu and target.dtype == dtype:
                fill(target.view(torch.uint8).numpy(), number, offset)
                continue
            fill(host[staged], number, offset)
            stored = buffer[staged].view(dtype)
            if target.dtype != dtype:
                stored = stored.to(self._device, non_blocking=ahead)
            target.copy_(stored, non_blocking=ahead)
            narrowed = target.dtype == torch.float16 != dtype
            if narrowed and (target.isinf() & stored.isfinite()).any():
                raise overflow(name, "F16")
        self._lane.give_back(buffer)
