"""An axis that is laid out group by group, as Qwen3-Next's fused projections are."""

from dataclasses import dataclass

from shardprep.geometry.axes import Axis, Heads
from shardprep.geometry.cuts import Ranges


@dataclass(frozen=True)
class ByGroup(Axis):
    """Each group has the indices that its heads share, and then `runs` runs of all its heads."""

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
