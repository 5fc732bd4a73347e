"""Fills torch tensors with any selection of any lazy tensor, and checks all that it reads."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from math import prod
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from shardprep.base.dtypes import WIDTH, Array
from shardprep.base.errors import ShardprepError, some_of
from shardprep.base.workers import thread_count
from shardprep.checkpoints.shard_folder import Gathered
from shardprep.geometry.reads import Move, Run, Selection, plan_reads, strides_of
from shardprep.loader import batches
from shardprep.loader.batches import Copy
from shardprep.loader.copying import Read, reader_of, view_of
from shardprep.loader.transfer import TORCH_TYPES, Transfer
from shardprep.shards.parts import Part, mended_parts
from shardprep.storage.crc import check_rest
from shardprep.storage.files import File
from shardprep.tensors.cast import Cast
from shardprep.tensors.rows import Joined
from shardprep.tensors.tensor import Placement, Tensor

_GAP_BYTES = 2**20


class Wanted(NamedTuple):
    name: str
    tensor: Tensor
    selection: Selection
    target: torch.Tensor  # of the selection's shape, with any strides and dtype


class Position(NamedTuple):
    """A process's place among others."""

    number: int = 0
    among: int = 1


def runs_of(
    tensor: Tensor, placement: Placement, selection: Selection, rank: Position
) -> Sequence[Run]:
    """What several stored ranks hold comes from the one whose other bytes `rank` needs anyway."""
    longest = (batches.BATCH_BYTES - batches.ALIGNMENT) // WIDTH[tensor.dtype]
    nearest = rank.number * placement.tp // rank.among
    return plan_reads(tensor.shape, placement.cut, placement.tp, selection, nearest, longest)


def needed_bytes(
    parts: Sequence[Sequence[Part]],
    tensors: Sequence[Tensor],
    selections: Sequence[Selection],
    rank: Position,
) -> dict[Part, int]:
    """Each part that may be read, with the bytes that certainly will be."""
    needed, is_computed = Counter[Part](), False
    for tensor, selection in zip(tensors, selections, strict=True):
        if isinstance(tensor := tensor.source if isinstance(tensor, Cast) else tensor, Gathered):
            for run in runs_of(tensor, tensor.placement(), selection, rank):
                needed[tensor.parts[run.rank]] += sum(run.sizes) * WIDTH[tensor.dtype]
        else:
            is_computed = True  # from any rank's pieces
    return {part: needed[part] for part in chain(*parts) if is_computed or part in needed}


class Loader:
    """No target may be used before `finish` has returned.

    `parts` and `files` are all that the tensors may be read from. Processes of one host that read
    the same tensors in the same order, and fail together, take a `turn` each at checking CRCs.
    If it `may_repeat` its copies, a damaged file in a cache is fetched again and read again.
    """

    def __init__(
        self,
        device: torch.device,
        parts: Sequence[Part],
        files: Sequence[File],
        rank: Position,
        turn: Position,
        verify: bool,
        may_repeat: bool = True,
    ) -> None:
        # A thread that decompresses leaves the disk idle for half of its time.
        threads = thread_count() * (2 if any(part.is_compressed for part in parts) else 1)
        self.device, self.transfer, self._may_repeat = device, Transfer(device, threads), may_repeat
        self._parts, self._files, self._rank, self._turn = parts, files, rank, turn
        self._verify, self._submitted = verify, list[Wanted]()
        self._checks: set[Callable[[], None]] = set()
        # So that each file is unmapped as soon as all that was wanted of it has been copied.
        self._readers: WeakValueDictionary[File, Read] = WeakValueDictionary()
        self._ends: dict[File, int] = {}  # of the last run that was wanted from each part

    def submit(self, wanted: Wanted, arrived: Array | None = None) -> None:
        """`arrived` has the bytes of the stored share that is wanted, if another has read them."""
        if self._may_repeat:
            self._submitted.append(wanted)
        for part in _through_joins(wanted):
            self._submit(part, arrived)

    def _submit(self, wanted: Wanted, arrived: Array | None) -> None:
        name, tensor, selection, target = wanted
        is_own_type = target.dtype == TORCH_TYPES[tensor.dtype]
        if is_own_type and isinstance(tensor, Cast) and tensor.source.dtype != "F64":
            tensor = tensor.source  # the device rounds as a split would
        elif is_own_type and target.itemsize == 1:
            target = target.view(torch.uint8)  # torch can't rearrange every kind of float8
        wanted = Wanted(name, tensor, selection, target)
        placement = tensor.placement()
        if self._verify and placement and placement.check and placement.check not in self._checks:
            self._checks.add(placement.check)
            if len(self._checks) % self._turn.among == self._turn.number:
                self.transfer.submit_stream(_checking(placement.check))
        if not target.numel():
            return
        if placement is None:
            return self.transfer.submit_stream(_computed(wanted))
        for run in runs_of(tensor, placement, selection, self._rank):
            if arrived is None:
                file, start = placement.start(run.rank)
                read = self._readers.get(file) or self._readers.setdefault(file, reader_of(file))
                if placement.note:
                    first, width = start + run.start * WIDTH[tensor.dtype], WIDTH[tensor.dtype]
                    if first - self._ends.get(file, 0) > _GAP_BYTES:
                        file.read_exactly()
                    self._ends[file] = first + sum(run.sizes) * width
            else:
                read, start = view_of(arrived), 0
            if placement.note is None:
                self.transfer.submit(_exact(wanted, run, read, start))
            else:
                report = partial(placement.note, run.rank, run.block) if self._verify else None
                self.transfer.submit([_whole_pieces(wanted, run, read, start, report)])

    def wait(self) -> None:
        """Until the targets are filled, with bytes that are yet to be proved."""
        self.transfer.finish()

    def finish(self) -> None:
        self.wait()
        while mended := mended_parts(self._parts, self._verify):
            if not self._may_repeat:
                raise ShardprepError(
                    f"The cached copy of {some_of(mended)} was damaged, and has been replaced. "
                    "Start the engine again."
                )
            again, self._submitted = self._submitted, []
            for wanted in again:
                self.submit(wanted)
            self.wait()
        if self._verify:
            check_rest(self._files)
        self._submitted.clear()

    def close(self) -> None:
        self.transfer.close()
        self._submitted.clear()


def _through_joins(wanted: Wanted) -> Iterator[Wanted]:
    """A box of joined or stacked matrices is a box of each, and those may have placements."""
    name, tensor, selection, target = wanted
    is_box = len(selection) in (2, 3) and all(len(ranges) == 1 for ranges in selection)
    if not (is_box and isinstance(tensor, Joined) and (starts := tensor.starts_by_matrix)):
        yield wanted
        return
    ((first, last),), ((top, bottom),), columns = (((0, 1),), *selection)[-3:]
    for matrix in range(first, last):
        own, base = (
            target[matrix - first] if target.ndim == 3 else target,
            matrix * tensor.shape[-2],
        )
        for index in range(
            bisect_right(starts, base + top) - 1, bisect_left(starts, base + bottom)
        ):
            source, row = tensor.sources[index], starts[index] - base
            start, stop = max(top, row), min(bottom, row + source.rows)
            rows = ((start - row, stop - row),)
            yield Wanted(name, source, (rows, columns), own[start - top : stop - top])


def _box(target: torch.Tensor, move: Move) -> torch.Tensor:
    if move.shape == target.shape:
        return target
    skipped = sum(index * by for index, by in zip(move.target, target.stride(), strict=True))
    return target.as_strided(move.shape, target.stride(), target.storage_offset() + skipped)


def _stored_type(wanted: Wanted) -> torch.dtype:
    is_bytes = wanted.target.dtype == torch.uint8 and WIDTH[wanted.tensor.dtype] == 1
    return torch.uint8 if is_bytes else TORCH_TYPES[wanted.tensor.dtype]


def _whole_pieces(
    wanted: Wanted, run: Run, read: Read, start: int, report: Callable[[Array], None] | None
) -> Copy:
    dtype = _stored_type(wanted)
    offset, sizes = start + run.start * dtype.itemsize, [n * dtype.itemsize for n in run.sizes]
    targets = [(_box(wanted.target, move), move.source - run.start) for move in run.moves]
    return Copy(wanted.name, dtype, read, offset, sizes, report, run.strides, targets)


def _exact(wanted: Wanted, run: Run, read: Read, start: int) -> Iterator[Copy]:
    """Where there is no hash to compare, only the wanted bytes go to the device."""
    dtype = _stored_type(wanted)
    for move in run.moves:
        offset, size = start + move.source * dtype.itemsize, prod(move.shape)
        own = read
        if run.extent(move) > size or offset % dtype.itemsize:
            own, offset = partial(_gather, read, offset, run, move, dtype.itemsize), 0
        targets, strides = [(_box(wanted.target, move), 0)], strides_of(move.shape)
        yield Copy(wanted.name, dtype, own, offset, [size * dtype.itemsize], None, strides, targets)


def _gather(
    read: Read, offset: int, run: Run, move: Move, width: int, buffer: Array, _: int
) -> Array:
    # The pages of this array are never touched if the file is mapped.
    around = read(np.empty(run.extent(move) * width, np.uint8), offset)
    box = as_strided(around, (*move.shape, width), (*(by * width for by in run.strides), 1))
    np.copyto(buffer.reshape(box.shape), box)
    return buffer


def _computed(wanted: Wanted) -> Iterator[Copy]:
    """From the same blocks that a split would cut, so the values are the same."""
    tensor, selection = wanted.tensor, wanted.selection
    if selection and len(selection[0]) == 1 and (narrow := tensor.narrowed(*selection[0][0])):
        tensor, selection = narrow, (((0, narrow.shape[0]),), *selection[1:])
    blocks: Iterator[Array] = iter(())
    following = None  # the block that `blocks` gives next
    for run in plan_reads(tensor.shape, None, 1, selection, 0, 1):
        if following is None:
            blocks, following = tensor.blocks(run.block), run.block
        rows, following = next(islice(blocks, run.block - following, None)), run.block + 1
        read = view_of(rows.reshape(-1).view(np.uint8))
        yield from _exact(wanted, run, read, -run.start * rows.itemsize)


def _checking(check: Callable[[], None]) -> Iterator[Copy]:
    """A stream with nothing to copy. It runs beside the tensor's copies, on the same pages."""
    check()
    yield from ()
