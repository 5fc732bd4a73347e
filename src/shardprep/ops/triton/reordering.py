"""`act_order.reorder` in one launch."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from shardprep.ops.routing import Routing

_FEWEST_STAGED_ROWS, _MOST_STAGED_BYTES = 33, 2**16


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
