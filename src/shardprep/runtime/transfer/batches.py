"""Packs tensors into batches that each fill one staging buffer, in as few reads as possible.

Every read and every torch call hands over the GIL, which is slow to come back while another thread
is building the model.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from shardprep.base.dtypes import Array
from shardprep.runtime.transfer.copying import BYPASSES_CACHE

BATCH_BYTES = 2**24 if BYPASSES_CACHE else 2**23  # an ordinary copy gains from staying in cache
_ALIGNMENT = 64  # a byte's place in the buffer matches its offset in the source, modulo this

# Fills a byte array from a source, starting at a byte offset.
Read = Callable[[Array, int], None]


class Blocks(NamedTuple):
    """The byte offsets at which a tensor's checksummed blocks meet, and room for their hashes."""

    bounds: Sequence[int]
    hashes: Array


class Piece(NamedTuple):
    name: str
    dtype: torch.dtype  # as stored
    target: Tensor  # flat
    within_run: slice  # bytes
    hash: Array | None  # one element, to be filled

    @property
    def is_cast(self) -> bool:
        return self.target.dtype != self.dtype


@dataclass
class Run:
    """Pieces that are neighbours both in their source and in the buffer."""

    read: Read
    offset: int  # in the source
    at: int  # in the buffer
    size: int = 0
    pieces: list[Piece] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.at + self.size


class Packer:
    def __init__(self) -> None:
        self._batches: list[list[Run]] = []  # only the last still takes pieces

    def add(
        self,
        name: str,
        dtype: torch.dtype,
        target: Tensor,
        read: Read,
        offset: int,
        blocks: Blocks | None,
    ) -> None:
        """A block is never divided, even if it is larger than a batch."""
        width = dtype.itemsize

        def append(run: Run, start: int, stop: int, hash: Array | None) -> None:
            within_run = slice(run.size, run.size + stop - start)
            piece = target[start // width : stop // width]
            run.pieces.append(Piece(name, dtype, piece, within_run, hash))
            run.size = within_run.stop

        if blocks:
            for number, (start, stop) in enumerate(pairwise(blocks.bounds)):
                run = self._run_with_room(read, offset + start, stop - start)
                append(run, start, stop, blocks.hashes[number : number + 1])
            return
        start, size = 0, target.numel() * width
        while start < size:
            run = self._run_with_room(read, offset + start, width)
            stop = min(size, start + BATCH_BYTES - run.end)
            append(run, start, stop, None)
            start = stop

    def take_full(self) -> list[list[Run]]:
        full, self._batches = self._batches[:-1], self._batches[-1:]
        return full

    def take_all(self) -> list[list[Run]]:
        batches, self._batches = self._batches, []
        return batches

    def _run_with_room(self, read: Read, offset: int, size: int) -> Run:
        """A run that ends at `offset`: the last one if it does, or else a new one."""
        last = self._batches[-1][-1] if self._batches else None
        if last is None or (at := last.end + (offset - last.end) % _ALIGNMENT) + size > BATCH_BYTES:
            self._batches.append([Run(read, offset, offset % _ALIGNMENT)])
        elif last.read is not read or last.offset + last.size != offset:
            self._batches[-1].append(Run(read, offset, at))
        return self._batches[-1][-1]
