"""One token's attention over a cache. What the mask hides is never read."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

_PROGRAMS = 256  # about two for each processor
_MOST_SPLITS = 32
_BLOCK_BYTES = 2**14  # of keys


@triton.jit(do_not_specialize=["length", "heads"])
def _attend(
    queries, keys, values, mask, sums, weights, scale, length, heads,
    GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    BG: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """One program takes the queries that share a head of keys, and every nth block of those."""
    head, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    members, k, v = tl.arange(0, BG), tl.arange(0, BK), tl.arange(0, BV)
    rows, real = head * GROUP + members, members < GROUP
    query = tl.load(queries + rows[:, None] * DK + k, real[:, None] & (k < DK), 0)
    most = tl.full((BG,), -1e30, tl.float32)
    total, result = tl.zeros((BG,), tl.float32), tl.zeros((BG, BV), tl.float32)
    for start in range(split * BN, length, splits * BN):
        n = start + tl.arange(0, BN)
        seen = tl.load(mask + head // heads * length + n, n < length, 0) != 0
        places = (head * length + n)[:, None]
        key = tl.load(keys + places * DK + k, seen[:, None] & (k < DK), 0)
        value = tl.load(values + places * DV + v, seen[:, None] & (v < DV), 0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        scores = tl.where(seen[None, :], scores, float("-inf"))
        new_most = tl.maximum(most, tl.max(scores, 1))
        shares, fade = tl.exp(scores - new_most[:, None]), tl.exp(most - new_most)
        most, total = new_most, total * fade + tl.sum(shares, 1)
        result *= fade[:, None]
        result = tl.dot(shares.to(value.dtype), value, result, input_precision="ieee")
    slots = rows * splits + split
    tl.store(sums + slots[:, None] * DV + v, result, real[:, None] & (v < DV))
    tl.store(weights + 2 * slots, most, real)
    tl.store(weights + 2 * slots + 1, total, real)


@triton.jit(do_not_specialize=["splits"])
def _join(sums, weights, outputs, splits, DV: tl.constexpr, BV: tl.constexpr, BS: tl.constexpr):
    row, split, v = tl.program_id(0).to(tl.int64), tl.arange(0, BS), tl.arange(0, BV)
    slots, real = row * splits + split, split < splits
    most = tl.load(weights + 2 * slots, real, -1e30)
    fade = tl.exp(most - tl.max(most))
    total = tl.sum(tl.load(weights + 2 * slots + 1, real, 0) * fade)
    parts = tl.load(sums + slots[:, None] * DV + v, real[:, None] & (v < DV), 0)
    result = tl.sum(parts * fade[:, None], 0) / tl.maximum(total, 1e-30)
    tl.store(outputs + row * DV + v, result, v < DV)


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    """From [batch, heads, 1 or length, size] and a mask of booleans, to [batch, 1, heads, size]."""
    (batch, heads, length, key_size), value_size = keys.shape, values.shape[-1]
    group = queries.shape[1] // heads
    sizes = group, key_size, value_size
    padded = [max(16, triton.next_power_of_2(size)) for size in sizes]
    block = min(64, max(16, _BLOCK_BYTES // (max(padded[1:]) * keys.element_size())))
    splits = max(1, min(_MOST_SPLITS, -(-length // block), _PROGRAMS // (batch * heads)))
    rows = batch * heads * group
    sums = keys.new_empty(rows, splits, value_size, dtype=torch.float32)
    weights, outputs = sums.new_empty(rows, splits, 2), keys.new_empty(rows, value_size)
    mask = mask.expand(batch, 1, 1, length).contiguous().view(torch.uint8)
    with torch.cuda.device_of(keys):
        _attend[batch * heads, splits](
            *(queries.contiguous(), keys.contiguous(), values.contiguous(), mask, sums, weights),
            *(scale, length, heads, *sizes, *padded, block),
            num_stages=2,
            enable_fp_fusion=True,
        )
        _join[(rows,)](
            sums,
            weights,
            outputs,
            splits,
            value_size,
            padded[2],
            _MOST_SPLITS,
            enable_fp_fusion=True,
        )
    return outputs.view(batch, 1, -1, value_size)
