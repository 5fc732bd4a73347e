"""A tensor stored as boxes along any axes, each a small `torch.save` inside a rank's file."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import product
from math import prod

import numpy as np

from shardprep.base.dtypes import Array
from shardprep.base.errors import ShardprepError
from shardprep.checkpoints.torch_file import Place, open_torch_file, size_of, tensor_at
from shardprep.checkpoints.torch_pickle import SavedTensor
from shardprep.geometry.cuts import Shape
from shardprep.storage.crc import DESCRIPTOR, IN_DESCRIPTOR
from shardprep.storage.files import Cursor, Extent, File
from shardprep.tensors.stored import Fill, Stored
from shardprep.tensors.tensor import RowReader, Tensor

MOST_CUT_AXES = 4
_KEPT_OPEN = 8  # chunks that go on into the next block
_LONGEST_HEAD = 4096


class ChunkReader:
    """Chunks of one shape begin with the same bytes, so a zip is parsed only when those differ."""

    def __init__(self, files: Sequence[File]) -> None:
        self.files = files
        self._known: dict[tuple[str, Shape, int], tuple[bytes, SavedTensor]] = {}

    def find(
        self, name: str, dtype: str, shape: Shape, place: Sequence[int]
    ) -> tuple[File, Place, SavedTensor]:
        number, start, size = place
        file, key = self.files[number], (dtype, shape, size)
        head, saved = self._known.get(key, (b"", None))
        if saved and file.read(start, len(head)) == head:
            return file, Place(start + len(head), crc=IN_DESCRIPTOR), saved
        inside = _Slice(file, start, size)
        try:
            archive = open_torch_file(inside, inside.read(0, 4))
            saved = archive.state
            if not (isinstance(saved, SavedTensor) and (saved.dtype, saved.shape) == key[:2]):
                raise _not_there(file, name)
            offset = (member := archive.place(name, saved)).start(inside)
            has_descriptor = inside.read(offset + size_of(saved.storage), 4) == DESCRIPTOR
        except ShardprepError as error:
            raise _not_there(file, name) if type(error) is ShardprepError else error from None
        if has_descriptor and offset <= _LONGEST_HEAD and len(self._known) < 4096:
            self._known[key] = inside.read(0, offset), saved
        return file, Place(start + offset, crc=member.crc), saved


class _Slice(File):
    def __init__(self, file: File, start: int, size: int) -> None:
        super().__init__(file.name, size)
        self._file, self._start = file, start

    def _open(self, start: int, stop: int) -> Cursor:
        return _Shifted(self._file, self._start, start, stop)


class _Shifted(Cursor):
    def __init__(self, file: File, shift: int, start: int, stop: int) -> None:
        super().__init__(start, stop)
        self._stack, self._shift = ExitStack(), shift
        self._inner = self._stack.enter_context(file.cursor(shift + start, shift + stop))

    def read_at(self, offset: int, buffer: memoryview) -> None:
        self._inner.read_at(self._shift + offset, buffer)

    def close(self) -> None:
        self._stack.close()


class Chunked(Tensor):
    """`boxes` is `[chunk, (offsets, sizes), axis]`, and `places` `[chunk, (file, start, size)]`."""

    def __init__(
        self, name: str, dtype: str, shape: Shape, boxes: Array, places: Array, reader: ChunkReader
    ) -> None:
        number, start, size = places[0].tolist() if len(places) else (0, 0, 0)
        # One that lies in several files gets a thread to itself, whatever lies beside it.
        stop = start + size * (len(places) == 1)
        super().__init__(dtype, shape, Extent(reader.files[number], start, stop))
        self._name, self._boxes, self._places, self._reader = name, boxes, places, reader

    def blocks(self, first: int = 0) -> Iterator[Array]:
        outer, offsets, sizes = self._as_matrices()
        strides = np.array([prod(outer[axis + 1 :]) for axis in range(len(outer))], np.int64)
        tops, bottoms = offsets[:, :-1] @ strides, (offsets + sizes - 1)[:, :-1] @ strides
        chunks: dict[int, Tensor] = {}
        kept: dict[int, tuple[Fill, ExitStack]] = {}
        try:
            for row, block in self.buffers(first):
                stop = row + len(block)
                for index in np.flatnonzero((tops < stop) & (bottoms >= row)).tolist():
                    (*corner, column), (*counts, width) = offsets[index], sizes[index].tolist()
                    before = partial(_rows_before, outer, corner, counts)
                    if (begin := before(row)) == (end := before(stop)):
                        continue
                    if index not in kept:
                        chunks[index] = chunks.get(index) or tensor_at(*self._find(index))
                        kept[index] = _reading(chunks[index], begin)
                    fill, stack = kept[index]
                    own = np.unravel_index(np.arange(begin, end), counts)
                    rows = strides @ np.array(own) + (tops[index] - row)
                    _put(fill, block, rows, int(column), width)
                    if bottoms[index] < stop or len(kept) > _KEPT_OPEN:
                        del kept[index]
                        stack.close()
                yield block
        finally:
            for _, stack in kept.values():
                stack.close()

    @cached_property
    def files(self) -> list[File]:
        """By chunk."""
        return [self._reader.files[number] for number in self._places[:, 0].tolist()]

    def is_cut_like(self, other: "Chunked") -> bool:
        return np.array_equal(self._boxes, other._boxes)

    def sample(self, index: int, most: int) -> Array:
        """The first elements of a chunk, if it is row-major."""
        file, place, saved = self._find(index)
        if not isinstance(chunk := tensor_at(file, place._replace(crc=0), saved), Stored):
            return np.empty(0)
        return chunk.part(0, (min(most, prod(chunk.shape)),)).whole()

    def _as_matrices(self) -> tuple[Shape, Array, Array]:
        """The axes that number the rows, and the boxes with at least one of those and a width."""
        added = max(0, 2 - len(self.shape))
        offsets = np.pad(self._boxes[:, 0], ((0, 0), (0, added)))
        sizes = np.pad(self._boxes[:, 1], ((0, 0), (0, added)), constant_values=1)
        return (*self.shape, *[1] * added)[:-1], offsets, sizes

    def _find(self, index: int) -> tuple[File, Place, SavedTensor]:
        shape, place = tuple(self._boxes[index, 1].tolist()), self._places[index].tolist()
        return self._reader.find(self._name, self.dtype, shape, place)


def _rows_before(outer: Shape, corner: Sequence[int], counts: Sequence[int], row: int) -> int:
    """How many of a box's rows come before the whole tensor's `row`."""
    before = 0
    for axis, (offset, count) in enumerate(zip(corner, counts, strict=True)):
        index, row = divmod(row, prod(outer[axis + 1 :]))
        before += min(max(index - int(offset), 0), count) * prod(counts[axis + 1 :])
        if not 0 <= index - offset < count:
            break
    return before


def _reading(chunk: Tensor, row: int) -> tuple[Fill, ExitStack]:
    stack = ExitStack()
    if isinstance(chunk, Stored):
        return stack.enter_context(chunk.reading(row * chunk.width)), stack
    return RowReader(chunk, row).fill, stack


def _put(fill: Fill, block: Array, rows: Array, column: int, width: int) -> None:
    if width == block.shape[1] and rows[-1] - rows[0] == len(rows) - 1:
        fill(block[rows[0] : rows[-1] + 1])
    else:
        fill(values := np.empty((len(rows), width), block.dtype))
        block[rows, column : column + width] = values


def covers_once(shape: Shape, boxes: Array) -> bool:
    """Signed corners cancel wherever boxes meet, and leave the whole's only if they tile it."""
    cut = [axis for axis, size in enumerate(shape) if (boxes[:, :, axis] != (0, size)).any()]
    if len(cut) > MOST_CUT_AXES or not all(shape):
        return not all(shape) and not len(boxes)
    corners: Counter[Shape] = Counter()
    whole = [[0] * len(cut), [shape[axis] for axis in cut]]
    for sign, (offsets, sizes) in [(-1, whole), *((1, box) for box in boxes[:, :, cut].tolist())]:
        for far in product((0, 1), repeat=len(cut)):
            corner = tuple(o + n * f for o, n, f in zip(offsets, sizes, far, strict=True))
            corners[corner] += sign * (-1) ** sum(far)
    return not any(corners.values())


def _not_there(file: File, name: str) -> ShardprepError:
    return ShardprepError(
        f"{file.name} does not hold {name:.200} as .metadata says, in torch.save's format. Either "
        "the two are from different saves or one is damaged: copy all the files of one step again."
    )
