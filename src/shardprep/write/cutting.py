"""Reads each tensor once, cuts its blocks for the ranks, and hashes every piece."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np

from shardprep.base.checksums import block_hash, tensor_checksum
from shardprep.base.dtypes import WIDTH, Array, raw_bytes
from shardprep.base.messages import Advance, byte_progress
from shardprep.base.workers import Workers, thread_count
from shardprep.geometry.plan import Plan
from shardprep.shards.manifest import Manifest
from shardprep.storage.files import LONGEST_SKIP, Extent
from shardprep.tensors.tensor import Tensor
from shardprep.tensors.transposed import SPILL_FOLDER

# For one entry: a function from rank, byte offset in the rank's share and data, to nothing.
Put = Callable[[int, int, memoryview], None]


class Hashes:
    """The hash of every rank's piece of every block, with blocks numbered through the plan."""

    def __init__(self, plan: Plan) -> None:
        counts = (entry.pieces(plan.tp).blocks for entry in plan.entries)
        self.first_block = list(accumulate(counts, initial=0))
        self.table = np.zeros((self.first_block[-1], plan.tp), "<u8")
        self.done = np.zeros(self.first_block[-1], bool)

    def blocks_of(self, entry: int) -> slice:
        return slice(self.first_block[entry], self.first_block[entry + 1])

    def of_entry(self, entry: int) -> Array:
        return self.table[self.blocks_of(entry)]

    def checksums(self) -> tuple[str, ...]:
        return tuple(tensor_checksum(self.of_entry(i)) for i in range(len(self.first_block) - 1))


class Sink:
    """Takes the pieces. This one drops them, for a pass that wants only their hashes."""

    def open(self, entry: int) -> AbstractContextManager[Put]:
        return nullcontext(lambda rank, offset, data: None)

    def finished(self, entry: int, block: int, size: int) -> None:
        """Every rank's piece of a block has been put."""

    def abandon(self, error: BaseException) -> None:
        """A thread has stopped, so no other may go on waiting for it."""


@dataclass
class _Stretch:
    """Tensors that lie side by side in one file, for one thread and one HTTP request."""

    extent: Extent
    starts: list[tuple[int, int]]  # entry, and its first block that is still to do


def cut_tensors(
    plan: Plan,
    tensors: Sequence[Tensor],
    hashes: Hashes,
    sink: Sink,
    advance: Advance,
    order: Sequence[int] | None = None,
    spill_folder: Path | None = None,
) -> None:
    """In `order`, or else as the source lies. The blocks that `hashes` has as done are skipped."""
    starts, left = [], 0
    for index in range(len(tensors)) if order is None else order:
        tensor, done = tensors[index], hashes.done[hashes.blocks_of(index)]
        if not done.all():
            starts.append((index, first := int(done.argmin())))
            left += (tensor.rows - first * tensor.step) * tensor.width * WIDTH[tensor.dtype]
    advance(sum(tensor.nbytes for tensor in tensors) - left)
    # Out of the source's order, more of each thread's time goes in waiting for replies.
    workers: Workers[_Stretch] = Workers(thread_count() * (1 if order is None else 2))

    def copy_tensor(index: int, first: int) -> None:
        pieces, width = plan.entries[index].pieces(plan.tp), WIDTH[tensors[index].dtype]
        scratch = None
        with sink.open(index) as put:
            for block, rows in enumerate(tensors[index].blocks(first), first):
                workers.check()
                scratch = np.empty_like(rows) if scratch is None else scratch
                number, size = hashes.first_block[index] + block, 0
                for rank in range(plan.tp):
                    data = raw_bytes(pieces.take(rank, block, rows, scratch))
                    hashes.table[number, rank] = block_hash(data)
                    if data:
                        put(rank, pieces.offset(rank, block) * width, data)
                        size += len(data)
                sink.finished(index, number, max(size, rows.nbytes))
                advance(rows.nbytes)

    def copy_stretch(stretch: _Stretch) -> None:
        file, start, stop = stretch.extent
        try:
            # A tensor that resumes partway starts a range of its own.
            with nullcontext() if stretch.starts[0][1] else file.shared_cursor(start, stop):
                for index, first in stretch.starts:
                    copy_tensor(index, first)
        except BaseException as error:
            sink.abandon(error)
            raise

    token = SPILL_FOLDER.set(spill_folder)
    try:
        workers.run(copy_stretch, stretches_of(tensors, starts, keep_order=order is not None))
    finally:
        SPILL_FOLDER.reset(token)


def stretches_of(
    tensors: Sequence[Tensor], starts: list[tuple[int, int]], keep_order: bool = False
) -> Iterator[_Stretch]:
    # Long enough to make few requests, and short enough to keep all threads busy.
    longest = min(max(sum(tensor.nbytes for tensor in tensors) // 32, 2**23), 2**28)

    def extent_of(index: int) -> Extent:
        extent = tensors[index].extent
        assert extent is not None
        return extent

    if keep_order:
        longest = 2**22  # the threads can't be far apart
    else:
        starts = sorted(starts, key=lambda s: (extent_of(s[0]).file.name, extent_of(s[0]).start))
    stretch = None
    for index, first in starts:
        file, start, stop = extent = extent_of(index)
        if stretch and stretch.extent.file is file and not first and not stretch.starts[0][1]:
            same_data = extent == extent_of(stretch.starts[-1][0])
            adjacent = stretch.extent.start <= start <= stretch.extent.stop + LONGEST_SKIP // 16
            if same_data or (adjacent and stop - stretch.extent.start <= longest):
                stretch.extent = Extent(file, stretch.extent.start, max(stop, stretch.extent.stop))
                stretch.starts.append((index, first))
                continue
        if stretch:
            yield stretch
        stretch = _Stretch(extent, [(index, first)])
    if stretch:
        yield stretch


class _Enough(Exception):
    pass


class _Comparison(Sink):
    def __init__(self, manifest: Manifest, first_only: bool) -> None:
        self._expected, self._first_only = manifest.checksums, first_only
        self.hashes = Hashes(manifest.plan)
        self.different: list[int] = []

    def finished(self, entry: int, block: int, size: int) -> None:
        is_last = block == self.hashes.blocks_of(entry).stop - 1
        if is_last and tensor_checksum(self.hashes.of_entry(entry)) != self._expected[entry]:
            self.different.append(entry)
            if self._first_only:
                raise _Enough


def differing(manifest: Manifest, tensors: Sequence[Tensor], first_only: bool = False) -> list[str]:
    """Cuts `tensors` again, writing nothing, and names the entries that have other values."""
    comparison = _Comparison(manifest, first_only)
    with suppress(_Enough), byte_progress("Comparing", sum(t.nbytes for t in tensors)) as advance:
        cut_tensors(manifest.plan, tensors, comparison.hashes, comparison, advance)
    return [manifest.plan.entries[index].name for index in sorted(comparison.different)]
