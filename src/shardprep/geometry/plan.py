"""Tensors and a tp go in; an immutable plan comes out. No I/O."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby
from math import prod
from typing import NamedTuple

from shardprep.base.dtypes import WIDTH
from shardprep.base.errors import UsageError
from shardprep.geometry.axes import Axes, cut_of, shape_of
from shardprep.geometry.cuts import Cut, Pieces, Shape, pieces_of

_MOST_IN_A_PART = 2**15  # tensors: a part's headers are held in memory while it is written


class Item(NamedTuple):
    """A tensor to be written, whatever the tp."""

    name: str
    dtype: str
    axes: Axes

    @property
    def shape(self) -> Shape:
        return shape_of(self.axes)


class Entry(NamedTuple):
    """A tensor and its cut. Without one, every rank has a copy."""

    name: str
    dtype: str
    shape: Shape
    cut: Cut | None

    def pieces(self, tp: int) -> Pieces:
        return pieces_of(self.shape, self.cut, tp)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * WIDTH[self.dtype]


@dataclass(frozen=True)
class Plan:
    tp: int
    entries: tuple[Entry, ...]
    parts: tuple[range, ...]  # runs of entries: the same for all ranks, which share file names
    carried_parts: int = 0  # the last ones, which hold what the model does not load

    @property
    def without_carried(self) -> "Plan":
        if not self.carried_parts:
            return self
        parts = self.parts[: -self.carried_parts]
        return Plan(self.tp, self.entries[: parts[-1].stop], parts)

    def part(self, index: int) -> "Plan":
        entries = self.entries[self.parts[index].start : self.parts[index].stop]
        return Plan(self.tp, entries, (range(len(entries)),))

    def piece_bounds(self, rank: int, index: int) -> list[int]:
        """Byte offsets, within the rank's share of an entry, at which its pieces meet."""
        pieces, width = self.entries[index].pieces(self.tp), WIDTH[self.entries[index].dtype]
        return [pieces.offset(rank, block) * width for block in range(pieces.blocks + 1)]

    def rank_bytes(self) -> list[int]:
        return _rank_bytes(Counter(entry[1:] for entry in self.entries), self.tp)


def check_tp(tp: int) -> None:
    if type(tp) is not int or tp < 1:
        raise UsageError(f"tp must be a whole number from 1, not {tp!r}.")


def make_plan(
    items: Iterable[Item],
    tp: int,
    max_part_size: int,
    module_of: Callable[[str], str] = lambda name: name.rpartition(".")[0],
    carried: int = 0,
) -> Plan:
    """The last `carried` items get parts of their own."""
    entries = tuple(Entry(i.name, i.dtype, i.shape, cut_of(i.axes, tp)) for i in items)
    end = len(entries) - carried
    own = _parts(entries[:end], 0, tp, max_part_size, module_of)
    last = _parts(entries[end:], end, tp, max_part_size, module_of) if carried else ()
    return Plan(tp, entries, own + last, len(last))


def _parts(
    entries: Iterable[Entry],
    index: int,
    tp: int,
    max_part_size: int,
    module_of: Callable[[str], str],
) -> tuple[range, ...]:
    """`index` is that of the first entry."""
    starts, filled = [index], 0
    # A module's tensors share a part: DeepSpeed's kernel loader needs a weight beside its bias.
    for _, module in groupby(entries, lambda entry: module_of(entry.name)):
        sizes = [max(entry.pieces(tp).sizes) * WIDTH[entry.dtype] for entry in module]
        size = sum(sizes) + 256 * len(sizes)  # with room for their lines in the header
        if filled and (filled + size > max_part_size or index - starts[-1] >= _MOST_IN_A_PART):
            starts.append(index)
            filled = 0
        index, filled = index + len(sizes), filled + size
    return tuple(map(range, starts, [*starts[1:], index]))


def rank_bytes(kinds: Counter[tuple[str, Axes]], tp: int) -> list[int]:
    """Each rank's weights, from a count of tensors by dtype and axes: cheap for any model."""
    cut: Counter[tuple[str, Shape, Cut | None]] = Counter()
    for (dtype, axes), count in kinds.items():
        cut[dtype, shape_of(axes), cut_of(axes, tp)] += count
    return _rank_bytes(cut, tp)


def _rank_bytes(kinds: Counter[tuple[str, Shape, Cut | None]], tp: int) -> list[int]:
    totals = [0] * tp
    for (dtype, shape, cut), count in kinds.items():
        for rank, size in enumerate(pieces_of(shape, cut, tp).sizes):
            totals[rank] += count * size * WIDTH[dtype]
    return totals
