"""Moves bytes into a rank's tensors on several threads."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import torch
from torch import Tensor

from shardprep.dtypes import Array
from shardprep.folder.checksums import block_hash
from shardprep.runtime import batches
from shardprep.runtime.batches import Blocks, Packer, Piece, Read, Run
from shardprep.runtime.staging import Staging
from shardprep.views.cast import overflow
from shardprep.write.workers import thread_count


class Transfer:
    def __init__(self, device: torch.device) -> None:
        self._device, self._staging = device, Staging(device, thread_count())
        self._pool = ThreadPoolExecutor(thread_count(), initializer=_own_stream, initargs=(device,))
        self._packer = Packer()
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
        read: Read,
        offset: int = 0,
        blocks: Blocks | None = None,
    ) -> None:
        """Fill the flat `target` from `offset` on, which is a multiple of the dtype's width."""
        self._packer.add(name, dtype, target, read, offset, blocks)
        self._send(self._packer.take_full())

    def finish(self) -> None:
        self._caller_is_idle.set()
        try:
            self._send(self._packer.take_all())
            for future in self._pending:
                future.result()
        finally:
            self.close()

    def close(self) -> None:
        """Abandon whatever has not been copied yet."""
        self._caller_is_idle.set()
        self._pool.shutdown(cancel_futures=True)
        self._packer, self._pending = Packer(), []
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _send(self, ready: list[list[Run]]) -> None:
        self._pending += [self._pool.submit(self._copy, batch) for batch in ready]

    @torch.inference_mode()
    def _copy(self, batch: list[Run]) -> None:
        with self._staging.borrow(max(batches.BATCH_BYTES, batch[-1].end)) as buffer:
            for run in batch:
                if all(piece.target.is_cpu and not piece.is_cast for piece in run.pieces):
                    _read_in_place(run)
                else:
                    _read_through(buffer[run.at : run.end], run)


def _own_stream(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream())


def _read_in_place(run: Run) -> None:
    for piece in run.pieces:
        data = piece.target.view(torch.uint8).numpy()
        run.read(data, run.offset + piece.within_run.start)
        _note_hash(piece, data)


def _read_through(buffer: Array, run: Run) -> None:
    run.read(buffer, run.offset)
    for piece in run.pieces:
        data, target = buffer[piece.within_run], piece.target
        _note_hash(piece, data)
        if not len(data):
            continue
        stored = torch.frombuffer(data, dtype=piece.dtype)  # unlike a view, keeps the GIL
        if piece.is_cast:
            stored = stored.to(target.device, non_blocking=target.is_cuda)
        target.copy_(stored, non_blocking=target.is_cuda)
        narrowed = piece.is_cast and target.dtype == torch.float16
        if narrowed and (target.isinf() & stored.isfinite()).any():
            raise overflow(piece.name, "F16")


def _note_hash(piece: Piece, data: Array) -> None:
    if piece.hash is not None:
        piece.hash[0] = block_hash(data.data)
