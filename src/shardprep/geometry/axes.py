"""Kinds of axis that can be cut, each with its rule for dealing indices out to ranks."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache

from shardprep.geometry.cuts import Cut, Ranges, Shape


def deal(count: int, hands: int, hand: int) -> tuple[int, int]:
    """One hand's [start, stop) of `count` items. The first hands take the remainder."""
    each, extra = divmod(count, hands)
    start = hand * each + min(hand, extra)
    return start, start + each + (hand < extra)


@dataclass(frozen=True)
class Heads:
    """Query heads in equal groups, each group sharing one key/value head."""

    query: int
    key_value: int

    def of_rank(self, rank: int, tp: int) -> tuple[range, range]:
        """The rank's query heads and key/value heads.

        transformers needs one group size on a rank. So ranks get whole groups while there are
        enough; past that, several ranks share a group and divide its query heads.
        """
        size = self.query // self.key_value
        if tp <= self.key_value:
            first, stop = deal(self.key_value, tp, rank)
            return range(first * size, stop * size), range(first, stop)
        for group in range(self.key_value):
            ranks = range(*deal(tp, self.key_value, group))
            if rank in ranks:
                first, stop = deal(size, len(ranks), rank - ranks.start)
                return range(group * size + first, group * size + stop), range(group, group + 1)
        raise ValueError(f"rank {rank} is outside tp={tp}")


class Axis(ABC):
    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def ranges(self, rank: int, tp: int) -> Ranges: ...

    def share(self, rank: int, tp: int) -> int:
        return sum(stop - start for start, stop in self.ranges(rank, tp))


@dataclass(frozen=True)
class Even(Axis):
    """Independent channels or tokens, each `width` indices wide."""

    count: int
    width: int = 1
    unit: int = 1  # channels that share a scale, and are best kept together
    bounds: tuple[int, ...] = ()  # where the ranks of a stored split meet, in channels

    @property
    def size(self) -> int:
        return self.count * self.width

    def _grain(self, tp: int) -> int:
        grain = self.unit
        while grain > 8 and grain % 2 == 0:
            if (
                self.count >= grain * tp
                and -(-self.count // (grain * tp)) * grain * tp <= 1.1 * self.count
            ):
                return grain
            grain //= 2
        # GPU matrix kernels want multiples of 8, and better 64 where that unbalances little.
        if self.count % (8 * tp) and self.count >= 64 * 32 * tp:
            return 64
        return 8 if self.count >= 8 * tp else 1

    def ranges(self, rank: int, tp: int) -> Ranges:
        if len(self.bounds) == tp + 1:
            return ((self.bounds[rank] * self.width, self.bounds[rank + 1] * self.width),)
        grain = self._grain(tp)
        start, stop = (grain * at for at in deal(self.count // grain, tp, rank))
        return ((start * self.width, (self.count if rank == tp - 1 else stop) * self.width),)


@dataclass(frozen=True)
class _OfHeads(Axis):
    heads: Heads
    width: int  # of each


class Query(_OfHeads):
    @property
    def size(self) -> int:
        return self.heads.query * self.width

    def ranges(self, rank: int, tp: int) -> Ranges:
        mine, _ = self.heads.of_rank(rank, tp)
        return ((mine.start * self.width, mine.stop * self.width),)


class KeyValue(_OfHeads):
    @property
    def size(self) -> int:
        return self.heads.key_value * self.width

    def ranges(self, rank: int, tp: int) -> Ranges:
        _, mine = self.heads.of_rank(rank, tp)
        return ((mine.start * self.width, mine.stop * self.width),)


class GroupedQkv(_OfHeads):
    """Group after group, each its query heads, then its key head, then its value head."""

    @property
    def size(self) -> int:
        return (self.heads.query + 2 * self.heads.key_value) * self.width

    def ranges(self, rank: int, tp: int) -> Ranges:
        query, groups = self.heads.of_rank(rank, tp)
        size = self.heads.query // self.heads.key_value
        end = groups.stop * (size + 2)
        spans = (query.start + 2 * groups.start, query.stop + 2 * (groups.stop - 1)), (end - 2, end)
        return tuple((start * self.width, stop * self.width) for start, stop in spans)


@dataclass(frozen=True)
class Packed(Axis):
    """Several axes end to end, as in a fused QKV or gate/up projection."""

    segments: tuple[Axis, ...]

    @property
    def size(self) -> int:
        return sum(segment.size for segment in self.segments)

    def ranges(self, rank: int, tp: int) -> Ranges:
        ranges, base = [], 0
        for segment in self.segments:
            ranges += [(base + start, base + stop) for start, stop in segment.ranges(rank, tp)]
            base += segment.size
        return tuple(ranges)


@dataclass(frozen=True)
class Coarse(Axis):
    """One index for every `per` of another axis. One that a cut divides goes to both sides."""

    fine: Axis
    per: int

    @property
    def size(self) -> int:
        return -(-self.fine.size // self.per)

    def ranges(self, rank: int, tp: int) -> Ranges:
        spans = _joined(self.fine.ranges(rank, tp))
        return _joined(tuple((start // self.per, -(-stop // self.per)) for start, stop in spans))


@dataclass(frozen=True)
class GroupSize:
    """How many of a rank's query heads share one key/value head."""

    heads: Heads

    def share(self, rank: int, tp: int) -> int:
        query, key_value = self.heads.of_rank(rank, tp)
        return len(query) // len(key_value)


Size = Axis | GroupSize  # a number that differs from rank to rank
Axes = tuple[int | Axis, ...]  # a shape in which at most one axis is cut


@lru_cache(maxsize=4096)
def shape_of(axes: Axes) -> Shape:
    return tuple(axis if isinstance(axis, int) else axis.size for axis in axes)


@lru_cache(maxsize=4096)
def cut_of(axes: Axes, tp: int) -> Cut | None:
    for index, axis in enumerate(axes):
        if isinstance(axis, Axis):
            return Cut(index, tuple(_joined(axis.ranges(rank, tp)) for rank in range(tp)))
    return None


def _joined(ranges: Ranges) -> Ranges:
    joined: list[tuple[int, int]] = []
    for start, stop in ranges:
        if joined and joined[-1][1] >= start:
            joined[-1] = joined[-1][0], stop
        elif stop > start:
            joined.append((start, stop))
    return tuple(joined)


class BlockedQkv(_OfHeads):
    """CodeGen's: block after block, each three runs of its heads. Blocks are dealt as groups."""

    @property
    def size(self) -> int:
        return 3 * self.heads.query * self.width

    def ranges(self, rank: int, tp: int) -> Ranges:
        mine, blocks = self.heads.of_rank(rank, tp)
        each = self.heads.query // self.heads.key_value
        first, count = mine.start % each, len(mine) // len(blocks)
        starts = (run * each + first for run in range(3 * blocks.start, 3 * blocks.stop))
        return tuple((start * self.width, (start + count) * self.width) for start in starts)


@dataclass(frozen=True)
class ByGroup(Axis):
    """Qwen3-Next's: each group has what its heads share, then `runs` runs of all its heads."""

    heads: Heads
    shared: int
    width: int  # of one head in one run
    runs: int

    @property
    def size(self) -> int:
        return self.heads.key_value * self.shared + self.runs * self.heads.query * self.width

    def ranges(self, rank: int, tp: int) -> Ranges:
        mine, groups = self.heads.of_rank(rank, tp)
        period, count = self.size // self.heads.key_value, self.heads.query // self.heads.key_value
        if len(mine) >= count:
            return ((groups.start * period, groups.stop * period),)
        base = groups.start * period
        first = base + self.shared + mine.start % count * self.width
        starts = (first + run * count * self.width for run in range(self.runs))
        return (base, base + self.shared), *((at, at + len(mine) * self.width) for at in starts)
