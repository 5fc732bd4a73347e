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


class Copy(NamedTuple):
    name: str
    dtype: torch.dtype  # as stored
    target: Tensor  # flat
    within_span: slice  # bytes
    hash: Array | None  # one element, to be filled

    @property
    def is_cast(self) -> bool:
        return self.target.dtype != self.dtype


@dataclass
class Span:
    """Copies that are neighbours both in their source and in the buffer."""

    read: Read
    offset: int  # in the source
    at: int  # in the buffer
    size: int = 0
    copies: list[Copy] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.at + self.size


class Packer:
    def __init__(self) -> None:
        self._batches: list[list[Span]] = []  # only the last still takes copies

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

        def append(span: Span, start: int, stop: int, hash: Array | None) -> None:
            within_span = slice(span.size, span.size + stop - start)
            copy = target[start // width : stop // width]
            span.copies.append(Copy(name, dtype, copy, within_span, hash))
            span.size = within_span.stop

        if blocks:
            for number, (start, stop) in enumerate(pairwise(blocks.bounds)):
                span = self._span_with_room(read, offset + start, stop - start)
                append(span, start, stop, blocks.hashes[number : number + 1])
            return
        start, size = 0, target.numel() * width
        while start < size:
            span = self._span_with_room(read, offset + start, width)
            stop = min(size, start + BATCH_BYTES - span.end)
            append(span, start, stop, None)
            start = stop

    def take_full(self) -> list[list[Span]]:
        full, self._batches = self._batches[:-1], self._batches[-1:]
        return full

    def take_all(self) -> list[list[Span]]:
        batches, self._batches = self._batches, []
        return batches

    def _span_with_room(self, read: Read, offset: int, size: int) -> Span:
        """A span that ends at `offset`: the last one if it does, or else a new one."""
        last = self._batches[-1][-1] if self._batches else None
        if last is None or (at := last.end + (offset - last.end) % _ALIGNMENT) + size > BATCH_BYTES:
            self._batches.append([Span(read, offset, offset % _ALIGNMENT)])
        elif last.read is not read or last.offset + last.size != offset:
            self._batches[-1].append(Span(read, offset, at))
        return self._batches[-1][-1]
