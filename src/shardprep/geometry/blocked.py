"""CodeGen's fused projection."""

from dataclasses import dataclass

from shardprep.geometry.axes import Axis, Heads
from shardprep.geometry.cuts import Ranges


@dataclass(frozen=True)
class BlockedQkv(Axis):
    """Block after block, each three runs of its heads. The blocks are dealt as groups are."""

    heads: Heads
    width: int

    @property
    def size(self) -> int:
        return 3 * self.heads.query * self.width

    def ranges(self, rank: int, tp: int) -> Ranges:
        mine, blocks = self.heads.of_rank(rank, tp)
        each = self.heads.query // self.heads.key_value
        first, count = mine.start % each, len(mine) // len(blocks)
        starts = (run * each + first for run in range(3 * blocks.start, 3 * blocks.stop))
        return tuple((start * self.width, (start + count) * self.width) for start in starts)
