"""Moves bytes into a rank's tensors on several threads, through a few small pinned buffers."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor

from shardprep.dtypes import Array
from shardprep.runtime.slots import Slot
from shardprep.views.cast import overflow
from shardprep.write.workers import thread_count

CHUNK_BYTES = 2**23

# Fills a byte array from a slot's stored data, given the chunk's index and byte offset.
Fill = Callable[[Array, int, int], None]


class _Lane:
    """One thread's stream and two buffers: one fills while the other is on its way to the GPU."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._buffers = [
            (torch.empty(0), torch.cuda.Event() if self._stream else None) for _ in "ab"
        ]

    @contextmanager
    def staging(self, size: int) -> Iterator[Tensor]:
        buffer, in_use = self._buffers.pop(0)
        if in_use:
            in_use.synchronize()
        if len(buffer) < size:
            pinned = self._stream is not None
            buffer = torch.empty(max(size, CHUNK_BYTES), dtype=torch.uint8, pin_memory=pinned)
        self._buffers.append((buffer, in_use))
        if not in_use:
            yield buffer[:size]
            return
        with torch.cuda.stream(self._stream):
            yield buffer[:size]
            in_use.record()


class Transfer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._local = threading.local()
        self._pool = ThreadPoolExecutor(thread_count(), initializer=self._start_thread)
        self._pending: list[Future[None]] = []
        self._synchronize()  # memory that the allocator hands out may still have work queued

    def submit(self, slot: Slot, fill: Fill, bounds: Sequence[int] | None = None) -> None:
        """`bounds` are the byte offsets at which to divide the data; any will do by default."""
        target, width = slot.target(), slot.dtype.itemsize
        size = target.numel() * width
        for index, (start, stop) in enumerate(
            pairwise(bounds or [*range(0, size, CHUNK_BYTES), size])
        ):
            piece = target[start // width : stop // width]
            self._pending.append(self._pool.submit(self._copy, slot, piece, fill, index, start))

    def finish(self) -> None:
        try:
            for future in self._pending:
                future.result()
        finally:
            self._pool.shutdown(cancel_futures=True)
            self._synchronize()

    def _start_thread(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        self._local.lane = _Lane(self._device)

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    @torch.inference_mode()
    def _copy(self, slot: Slot, piece: Tensor, fill: Fill, index: int, offset: int) -> None:
        if piece.is_cpu and piece.dtype == slot.dtype:
            fill(piece.view(torch.uint8).numpy(), index, offset)
            return
        with self._local.lane.staging(piece.numel() * slot.dtype.itemsize) as staged:
            fill(staged.numpy(), index, offset)
            if piece.dtype == slot.dtype:
                piece.copy_(staged.view(slot.dtype), non_blocking=piece.is_cuda)
                return
            stored = staged.view(slot.dtype).to(self._device, non_blocking=piece.is_cuda)
            piece.copy_(stored)
            if piece.dtype == torch.float16 and (piece.isinf() & stored.isfinite()).any():
                raise overflow(slot.name, "F16")
