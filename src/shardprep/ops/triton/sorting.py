"""Sorts a product's rows by expert, and its inputs by act-order group, in one launch each."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardprep.ops.weight import ExpertBlocks, Routing

_FEWEST_STAGED_ROWS, _MOST_STAGED_BYTES = 33, 2**16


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


def sort_into_blocks(routing: Routing, size: int) -> ExpertBlocks:
    """`size` is at most 256. An unused block's pairs are left unwritten."""
    if size not in routing.blocks:
        chosen, count = routing.chosen.contiguous(), routing.most_blocks(size)
        experts = chosen.new_empty(count, dtype=torch.int32)
        blocks = ExpertBlocks(experts, experts.new_empty(count, size))
        bins = max(32, triton.next_power_of_2(routing.experts))
        _sort[(routing.experts,)](
            chosen, *blocks, len(chosen), count, size, bins, num_warps=8, enable_fp_fusion=True
        )
        routing.blocks[size] = blocks
    return routing.blocks[size]


@triton.jit(do_not_specialize=["copies"])
def _reorder(
    inputs, outputs, order, chosen, copies, K, width, WIDTH: tl.constexpr, STAGED: tl.constexpr
):
    row, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    if chosen is not None:
        order += tl.load(chosen + row) * width
    inputs += row // copies * K
    sources = tl.load(order + k, k < width, -1)
    if STAGED:  # scattered reads cost far less from shared memory
        whole = tl.load(inputs + tl.arange(0, WIDTH), tl.arange(0, WIDTH) < K)
        values = tl.where(sources >= 0, tl.gather(whole, tl.maximum(sources, 0), 0), 0)
    else:
        values = tl.load(inputs + sources, sources >= 0, 0)
    tl.store(outputs + row * width + k, values, k < width)


def reorder(inputs: Tensor, order: Tensor, routing: Routing | None) -> Tensor:
    chosen = None if routing is None else routing.chosen.contiguous()
    count, width = len(inputs if chosen is None else chosen), order.shape[1]
    outputs, whole = inputs.new_empty(count, width), triton.next_power_of_2(width)
    is_staged = count >= _FEWEST_STAGED_ROWS and whole * inputs.itemsize <= _MOST_STAGED_BYTES
    at_once = whole if is_staged else 512
    _reorder[count, -(-width // at_once)](
        *(inputs, outputs, order, chosen, count // len(inputs), inputs.shape[1], width),
        *(at_once, is_staged),
        num_warps=min(32, max(4, at_once // 512)),
        enable_fp_fusion=True,
    )
    return outputs
