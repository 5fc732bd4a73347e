"""From the elements that a process wants of a tensor to the stored pieces that hold them.

Shards for any tp and an ordinary checkpoint, which has one stored rank, are all read by this.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

from shardprep.geometry.cuts import Cut, Ranges, Shape, pieces_of

# For each axis, the ascending ranges that are wanted. The target has them end to end.
Selection = tuple[Ranges, ...]


class Move(NamedTuple):
    """A box of a stored share, and its place in the target."""

    shape: Shape
    source: int  # its first element, counted from the share's
    target: Shape  # an index for each axis


class Run(NamedTuple):
    """Neighbouring pieces of one stored share, for one read. All counts are of elements."""

    rank: int
    block: int  # of the first piece
    start: int
    sizes: tuple[int, ...]
    strides: Shape  # the share's
    moves: tuple[Move, ...]

    def extent(self, move: Move) -> int:
        """From the move's first element to just past its last."""
        return 1 + sum((size - 1) * by for size, by in zip(move.shape, self.strides, strict=True))


class _Segment(NamedTuple):
    """Consecutive indices along one axis."""

    source: int
    target: int
    length: int


def selection_of(shape: Shape, cut: Cut | None = None, rank: int = 0) -> Selection:
    """A rank's share, or with no cut all of it."""
    return tuple(
        cut.ranges[rank] if cut and axis == cut.axis else ((0, size),)
        for axis, size in enumerate(shape)
    )


@lru_cache(maxsize=4096)
def box_of(
    whole: Shape, shape: Shape, strides: Shape, offset: int
) -> tuple[Selection, list[int]] | None:
    """The box that a view of a row-major tensor is, if it is one. The view is not empty.

    With it comes the order of the view's axes in which its elements run as the box's do.
    """
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    own = strides_of(whole)
    last = offset + sum((size - 1) * by for size, by in zip(shape, strides, strict=True))
    ends = [
        (offset // by % size, last // by % size + 1) for size, by in zip(whole, own, strict=True)
    ]
    sizes = [stop - start for start, stop in ends]
    steps = _steps([shape[axis] for axis in order], [strides[axis] for axis in order])
    if min(sizes, default=1) < 1 or steps != _steps(sizes, own):
        return None
    return tuple((one,) for one in ends), order


def _steps(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """Sizes and strides in as few axes as can be, so equal for two views of the same elements."""
    steps: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if size > 1 and steps and steps[-1][1] == size * stride:
            steps[-1] = steps[-1][0] * size, stride
        elif size > 1:
            steps.append((size, stride))
    return steps


@lru_cache(maxsize=4096)
def plan_reads(
    shape: Shape, cut: Cut | None, tp: int, wanted: Selection, nearest: int, longest: int
) -> tuple[Run, ...]:
    """The tensor is stored with `cut` on `tp` ranks. Each wanted element is in exactly one move.

    What several ranks hold comes from the one closest to `nearest`. No piece is read twice or for
    nothing, and no run is longer than `longest`, unless it is a single piece.
    """
    pieces, runs = pieces_of(shape, cut, tp), []
    for rank, segments in _suppliers(cut, wanted, nearest):
        share, groups = pieces.shapes[rank], list[tuple[int, int, list[int]]]()
        last = -1  # where the last group ends
        for block in range(pieces.blocks):
            start, stop = pieces.offset(rank, block), pieces.offset(rank, block + 1)
            if start == stop == last:
                groups[-1][2].append(0)
            elif any(True for _ in _moves(share, start, stop, segments)):
                if start != last or stop - groups[-1][1] > longest:
                    groups.append((block, start, []))
                groups[-1][2].append(stop - start)
                last = stop
        for block, start, sizes in groups:
            moves = tuple(_moves(share, start, start + sum(sizes), segments))
            runs.append(Run(rank, block, start, tuple(sizes), strides_of(share), moves))
    return tuple(runs)


def _suppliers(
    cut: Cut | None, wanted: Selection, nearest: int
) -> Iterator[tuple[int, list[list[_Segment]]]]:
    """Each rank that is needed, and for each axis the segments of its share that are."""
    by_axis = list(map(_end_to_end, wanted))
    if cut is None:
        yield nearest, by_axis
        return
    left = by_axis[cut.axis]
    for rank in sorted(range(len(cut.ranges)), key=lambda rank: abs(rank - nearest - 0.25)):
        found: list[_Segment] = []
        for start, in_share, length in _end_to_end(cut.ranges[rank]):
            for index, target, count in _within(left, start, start + length):
                _extend(found, _Segment(in_share + index - start, target, count))
            left = [*_within(left, 0, start), *_within(left, start + length, 2**62)]
        if found:
            yield rank, [*by_axis[: cut.axis], found, *by_axis[cut.axis + 1 :]]


def _end_to_end(ranges: Ranges) -> list[_Segment]:
    segments, position = list[_Segment](), 0
    for start, stop in ranges:
        _extend(segments, _Segment(start, position, stop - start))
        position += stop - start
    return segments


def _extend(segments: list[_Segment], new: _Segment) -> None:
    """Neighbours on both sides become one, so that a share which is wanted whole is one move."""
    if segments and new[:2] == tuple(at + segments[-1].length for at in segments[-1][:2]):
        segments[-1] = segments[-1]._replace(length=segments[-1].length + new.length)
    elif new.length:
        segments.append(new)


def _within(segments: Sequence[_Segment], start: int, stop: int) -> Iterator[_Segment]:
    for source, target, length in segments:
        first, end = max(source, start), min(source + length, stop)
        if first < end:
            yield _Segment(first, target + first - source, end - first)


def _moves(share: Shape, start: int, stop: int, segments: list[list[_Segment]]) -> Iterator[Move]:
    """Of the wanted elements among the share's from `start` to `stop`."""
    strides = strides_of(share)
    for box in _boxes(share, start, stop):
        for sides in product(
            *(_within(own, *ends) for own, ends in zip(segments, box, strict=True))
        ):
            source = sum(side.source * by for side, by in zip(sides, strides, strict=True))
            yield Move(tuple(s.length for s in sides), source, tuple(s.target for s in sides))


def _boxes(shape: Shape, start: int, stop: int) -> Iterator[Ranges]:
    """A range of a row-major tensor's elements: some whole slices, and parts of two more."""
    if start >= stop:
        return
    if not shape:
        yield ()
        return
    inner = prod(shape[1:])
    first, last = -(-start // inner), stop // inner
    if first < last:
        yield ((first, last), *((0, size) for size in shape[1:]))
    for index in {start // inner, last} - {*range(first, last)[:1]}:
        ends = max(start - index * inner, 0), min(stop - index * inner, inner)
        yield from (((index, index + 1), *box) for box in _boxes(shape[1:], *ends))


def strides_of(shape: Shape) -> Shape:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
