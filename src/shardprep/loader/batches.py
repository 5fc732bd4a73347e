"""Packs copies into batches that each fill one staging buffer, in as few reads as possible.

Every read and every torch call hands over the GIL, which is slow to come back while another thread
is building the model.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from shardprep.base.dtypes import Array
from shardprep.geometry.cuts import Shape
from shardprep.loader.copying import BYPASSES_CACHE, Read

BATCH_BYTES = 2**24 if BYPASSES_CACHE else 2**23  # an ordinary copy gains from staying in cache
ALIGNMENT = 64  # a byte's place in the buffer matches its offset in the source, modulo this


class Copy(NamedTuple):
    """Neighbouring bytes of one stored tensor, and the boxes of them that are wanted."""

    name: str
    dtype: torch.dtype  # as stored
    read: Read
    offset: int  # in bytes, and a multiple of the dtype's width
    piece_sizes: Sequence[int]  # bytes
    report: Callable[[Array], None] | None  # takes the pieces' hashes
    strides: Shape  # of the stored elements
    targets: Sequence[tuple[Tensor, int]]  # each with the place of its first element among them

    @property
    def size(self) -> int:
        return sum(self.piece_sizes)

    @property
    def is_direct(self) -> bool:
        """Whether its bytes, as they are, are those of one target."""
        target = self.targets[0][0]
        return (target.dtype, target.nbytes) == (self.dtype, self.size) and target.is_contiguous()


@dataclass
class Span:
    """Copies that are neighbours both in their source and in the buffer."""

    at: int  # in the buffer
    size: int = 0
    copies: list[Copy] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.at + self.size


Batch = list[Span]


def pack(copies: Iterable[Copy]) -> list[Batch]:
    """Source by source. A copy is never divided, even if it is larger than a batch."""
    by_source, batches = defaultdict(list), list[Batch]()
    for copy in copies:
        by_source[copy.read].append(copy)
    for copy in chain(*by_source.values()):
        offset, size, last = copy.offset, copy.size, batches[-1][-1] if batches else None
        if last is None or (at := last.end + (offset - last.end) % ALIGNMENT) + size > BATCH_BYTES:
            batches.append([Span(offset % ALIGNMENT)])
        elif last.copies[0].read is not copy.read or last.copies[0].offset + last.size != offset:
            batches[-1].append(Span(at))
        batches[-1][-1].copies.append(copy)
        batches[-1][-1].size += size
    return batches
