"""Which expert each row goes to, and the rows gathered into blocks that share an expert."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor


class Blocks(NamedTuple):
    experts: Tensor  # [blocks]; the unused blocks come last, and have -1
    pairs: Tensor  # [blocks, size]; -1 where a block is not full


@dataclass(eq=False)
class Routing:
    """A pair is one token with one of its experts. A token's pairs are neighbours."""

    chosen: Tensor  # [pairs]: the expert of each
    experts: int
    blocks: dict[int, Blocks] = field(default_factory=dict)  # by size, for the next product

    def most_blocks(self, size: int) -> int:
        """A bound that needs no look at the choices, which only the device knows."""
        pairs = len(self.chosen)
        used = min(self.experts, pairs)
        return used + (pairs - used) // size


def sort_into_blocks(routing: Routing, size: int) -> Blocks:
    device, count = routing.chosen.device, routing.most_blocks(size)
    experts, pairs = routing.chosen.long().sort(stable=True)
    within_expert = torch.arange(len(pairs), device=device) - torch.searchsorted(experts, experts)
    place = within_expert % size
    block = (place == 0).cumsum(0) - 1
    return Blocks(
        experts.new_full((count,), -1).scatter_(0, block, experts),
        pairs.new_full((count * size,), -1).scatter_(0, block * size + place, pairs).view(-1, size),
    )
