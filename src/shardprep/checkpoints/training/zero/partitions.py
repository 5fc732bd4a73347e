"""Vectors of which each rank's file holds a piece, and the tensors that are cut from them."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from math import prod
from typing import Any

import numpy as np

from shardprep.base.dtypes import WIDTH
from shardprep.checkpoints.torch_file import Place, TorchFile, is_row_major, size_of
from shardprep.checkpoints.torch_pickle import SavedTensor
from shardprep.geometry.cuts import Shape
from shardprep.storage.crc import member_at
from shardprep.storage.files import Extent, damaged, start_of
from shardprep.tensors.stored import Scattered, Stored


class RankVectors:
    """Where one file keeps its pieces. In arrays, since ranks times tensors can be millions.

    `are_groups` if each is cut into many tensors.
    """

    def __init__(self, saved: TorchFile, vectors: Sequence[Any], are_groups: bool) -> None:
        self.file, rows = saved.file, []
        for one in vectors:
            if not (isinstance(one, SavedTensor) and is_row_major(one.shape, one.strides)):
                raise damaged(self.file.name, "it lacks some of its rank's weights")
            skipped = one.offset if all(one.shape) else 0
            place = saved.place("a partition", one)
            rows.append((*place, size_of(one.storage), skipped, prod(one.shape)))
        self.dtypes = [one.dtype for one in vectors]
        self._table = np.array(rows, np.int64).reshape(-1, 6)
        self._starts = np.zeros(len(rows), np.int64)  # 0 until the zip header has been read
        self.counts = self._table[:, 5]
        for index, (*_, size, _, count) in enumerate(rows):
            is_shared = count and (are_groups or count * WIDTH[self.dtypes[index]] < size)
            if is_shared and (member := self.vector(index).member):
                member.is_shared = True

    def vector(self, index: int) -> Stored:
        anchor, header, crc, whole, skipped, count = self._table[index].tolist()
        dtype = self.dtypes[index]
        offset, size = skipped * WIDTH[dtype], count * WIDTH[dtype]

        def start() -> int:
            if not self._starts[index]:
                self._starts[index] = Place(anchor, header).start(self.file)
            return int(self._starts[index])

        extent = Extent(self.file, anchor + offset, anchor + header + offset + size)
        member = member_at(self.file, anchor, start, whole, crc)
        return Stored(dtype, (count,), self.file, offset, start, extent, member)


def across_ranks(
    ranks: Sequence[RankVectors],
    index: int,
    shape: Shape,
    skipped: int = 0,
    window: tuple[int, int] | None = None,
) -> Scattered:
    """A tensor in the ranks' vectors laid end to end, or in one (start, count) window of each."""
    pieces = partial(_pieces, ranks, index, window)
    first, *more = [*islice(pieces(skipped, skipped + prod(shape)), 2)] or [ranks[0].vector(index)]
    # One that lies in several files gets a thread to itself, whatever lies beside it in the first.
    is_whole = not more and first.rows == prod(shape)
    extent = first.extent if is_whole else start_of(first.extent)
    return Scattered(first.dtype, shape, extent, pieces, skipped)


def _pieces(
    ranks: Sequence[RankVectors], index: int, window: tuple[int, int] | None, start: int, stop: int
) -> Iterator[Stored]:
    for rank in ranks:
        skipped, count = window or (0, int(rank.counts[index]))
        first, last = max(start, 0), min(stop, count)
        if first < last:
            yield rank.vector(index).part(skipped + first, (last - first,))
        start, stop = start - count, stop - count
        if stop <= 0:
            return
