"""Packs runs of bytes into batches that each fill one staging buffer, in as few reads as possible.

Every read and every torch call hands over the GIL, which is slow to come back while another thread
is building the model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from shardprep.base.dtypes import Array
from shardprep.loader.copying import BYPASSES_CACHE, Read

BATCH_BYTES = 2**24 if BYPASSES_CACHE else 2**23  # an ordinary copy gains from staying in cache
_ALIGNMENT = 64  # a byte's place in the buffer matches its offset in the source, modulo this


class Copy(NamedTuple):
    """Whole pieces of one tensor that are neighbours in their source, and where they go."""

    name: str
    dtype: torch.dtype  # as stored
    target: Tensor  # flat
    read: Read
    offset: int  # a multiple of the dtype's width
    piece_sizes: Sequence[int]  # bytes
    hashes: Array | None  # to be filled, by piece

    @property
    def is_cast(self) -> bool:
        return self.target.dtype != self.dtype


@dataclass
class Span:
    """Copies that are neighbours both in their source and in the buffer."""

    at: int  # in the buffer
    size: int = 0
    copies: list[Copy] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.at + self.size


class Packer:
    def __init__(self) -> None:
        self._batches: list[list[Span]] = []  # only the last still takes copies

    def add(self, copy: Copy) -> None:
        """A copy is never divided, even if it is larger than a batch."""
        offset, size = copy.offset, sum(copy.piece_sizes)
        last = self._batches[-1][-1] if self._batches else None
        if last is None or (at := last.end + (offset - last.end) % _ALIGNMENT) + size > BATCH_BYTES:
            self._batches.append([Span(offset % _ALIGNMENT)])
        elif last.copies[0].read is not copy.read or last.copies[0].offset + last.size != offset:
            self._batches[-1].append(Span(at))
        span = self._batches[-1][-1]
        span.copies.append(copy)
        span.size += size

    def take_full(self) -> list[list[Span]]:
        full, self._batches = self._batches[:-1], self._batches[-1:]
        return full

    def take_all(self) -> list[list[Span]]:
        batches, self._batches = self._batches, []
        return batches
