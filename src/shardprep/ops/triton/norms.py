"""RMS norms and rotary positions. Both compute in float32, and round once."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _norm(inputs, outputs, weight, epsilon, offset, N: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0).to(tl.int64) * N + columns
    values = tl.load(inputs + places, columns < N, 0).to(tl.float32)
    scales = tl.load(weight + columns, columns < N, 0).to(tl.float32) + offset
    values *= tl.rsqrt(tl.sum(values * values) / N + epsilon)
    tl.store(outputs + places, values * scales, columns < N)


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    inputs, width = inputs.contiguous(), len(weight)
    outputs, block = inputs.new_empty(inputs.shape), triton.next_power_of_2(width)
    with torch.cuda.device_of(inputs):
        _norm[(inputs.numel() // width,)](
            *(inputs, outputs, weight, epsilon, offset, width, block),
            num_warps=min(16, max(1, block // 256)),
            enable_fp_fusion=True,
        )
    return outputs


@triton.jit
def _rotate_head(source, target, cos, sin, weight, epsilon, offset, HALF, BLOCK: tl.constexpr):
    low = tl.arange(0, BLOCK)
    high, inside = low + HALF, low < HALF
    first = tl.load(source + low, inside, 0).to(tl.float32)
    second = tl.load(source + high, inside, 0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second) / (2 * HALF) + epsilon)
        first *= scale * (tl.load(weight + low, inside, 0).to(tl.float32) + offset)
        second *= scale * (tl.load(weight + high, inside, 0).to(tl.float32) + offset)
    turned = first * tl.load(cos + low, inside) - second * tl.load(sin + low, inside)
    tl.store(target + low, turned, inside)
    turned = second * tl.load(cos + high, inside) + first * tl.load(sin + high, inside)
    tl.store(target + high, turned, inside)


@triton.jit(do_not_specialize=["angle_rows"])
def _rotate(
    queries, keys, new_queries, new_keys, cos, sin, query_weight, key_weight, epsilon, offset,
    query_stride, key_stride, angle_rows,
    QUERY_HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program for each head of each token."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    cos += token % angle_rows * 2 * HALF
    sin += token % angle_rows * 2 * HALF
    if head < QUERY_HEADS:
        source = queries + token * query_stride + head * 2 * HALF
        target = new_queries + (token * QUERY_HEADS + head) * 2 * HALF
        _rotate_head(source, target, cos, sin, query_weight, epsilon, offset, HALF, BLOCK)
    else:
        source = keys + token * key_stride + (head - QUERY_HEADS) * 2 * HALF
        target = new_keys + (token * KEY_HEADS + head - QUERY_HEADS) * 2 * HALF
        _rotate_head(source, target, cos, sin, key_weight, epsilon, offset, HALF, BLOCK)


def rotate(
    queries: Tensor,
    keys: Tensor,
    cos: Tensor,
    sin: Tensor,
    norms: tuple[Tensor, Tensor, float, float] | None,
) -> tuple[Tensor, Tensor]:
    """[batch, tokens, heads, size], with a token's heads side by side. Angles have no heads.

    `norms` come first: the queries' weight, the keys', and their epsilon and offset.
    """
    new_queries, new_keys = queries.new_empty(queries.shape), keys.new_empty(keys.shape)
    queries, keys = queries.flatten(0, 1), keys.flatten(0, 1)
    (tokens, query_heads, size), key_heads = queries.shape, keys.shape[1]
    with torch.cuda.device_of(queries):
        _rotate[tokens, query_heads + key_heads](
            *(queries, keys, new_queries, new_keys, cos.contiguous(), sin.contiguous()),
            *(norms or (None, None, 0.0, 0.0)),
            *(queries.stride(0), keys.stride(0), cos.numel() // size),
            *(query_heads, key_heads, size // 2, triton.next_power_of_2(size // 2)),
            num_warps=1,
            enable_fp_fusion=True,
        )
    return new_queries, new_keys
