"""`sort_into_blocks` in one launch, where torch takes a dozen."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl

from shardprep.ops.routing import Blocks, Routing


@triton.jit(
    do_not_specialize=["count", "blocks", "size"], do_not_specialize_on_alignment=["chosen"]
)
def _sort(chosen, block_experts, block_pairs, count, blocks, size, BINS: tl.constexpr):
    """One program fills in one expert's blocks, and its share of the unused ones."""
    AT_ONCE: tl.constexpr = 1024
    expert, lanes, bins = tl.program_id(0), tl.arange(0, AT_ONCE), tl.arange(0, BINS)
    counts = tl.zeros((BINS,), tl.int32)
    for start in range(0, count, AT_ONCE):
        inside = start + lanes < count
        counts += tl.histogram(
            tl.load(chosen + start + lanes, inside, 0).to(tl.int32), BINS, inside
        )
    needs = tl.cdiv(counts, size)
    first = tl.sum(tl.where(bins < expert, needs, 0))
    for block in range(tl.sum(needs) + expert, blocks, tl.num_programs(0)):
        tl.store(block_experts + block, -1)

    filled = 0
    for start in range(0, count, AT_ONCE):
        mine = tl.load(chosen + start + lanes, start + lanes < count, -1) == expert
        places = first * size + filled + tl.cumsum(mine.to(tl.int32)) - 1
        tl.store(block_pairs + places, start + lanes, mine)
        tl.store(block_experts + places // size, expert, mine & (places % size == 0))
        filled += tl.sum(mine.to(tl.int32))
    padding = filled + tl.arange(0, 256)
    tl.store(block_pairs + first * size + padding, -1, padding < tl.cdiv(filled, size) * size)


def sort_into_blocks(routing: Routing, size: int) -> Blocks:
    """`size` is at most 256. An unused block's pairs are left unwritten."""
    if size not in routing.blocks:
        chosen, count = routing.chosen.contiguous(), routing.most_blocks(size)
        experts = chosen.new_empty(count, dtype=torch.int32)
        blocks = Blocks(experts, experts.new_empty(count, size))
        bins = max(32, triton.next_power_of_2(routing.experts))
        _sort[(routing.experts,)](
            chosen, *blocks, len(chosen), count, size, bins, num_warps=8, enable_fp_fusion=True
        )
        routing.blocks[size] = blocks
    return routing.blocks[size]
