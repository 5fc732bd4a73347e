"""`act_order.reorder` in one launch."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from shardprep.runtime.kernels.routing import Routing

_WIDTH = 512


@triton.jit(do_not_specialize=["copies", "K", "width"])
def _reorder(inputs, outputs, order, chosen, copies, K, width, WIDTH: tl.constexpr):
    row, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    if chosen is not None:
        order += tl.load(chosen + row) * width
    sources = tl.load(order + k, k < width, -1)
    values = tl.load(inputs + row // copies * K + sources, sources >= 0, 0)
    tl.store(outputs + row * width + k, values, k < width)


def reorder(inputs: Tensor, order: Tensor, routing: Routing | None) -> Tensor:
    chosen = None if routing is None else routing.chosen.contiguous()
    count, width = len(inputs if chosen is None else chosen), order.shape[1]
    outputs = inputs.new_empty(count, width)
    _reorder[count, -(-width // _WIDTH)](
        inputs,
        outputs,
        order,
        chosen,
        count // len(inputs),
        inputs.shape[1],
        width,
        _WIDTH,
        enable_fp_fusion=True,
    )
    return outputs
