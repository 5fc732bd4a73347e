"""Attention over the pages in Triton. Its launches depend only on the step's padded size."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardprep.decode.paged.attention import Layer
from shardprep.decode.paged.layout import PAGE, Inputs, tile_length

_PROGRAMS = 512  # enough to fill a GPU. With fewer tiles than that, they split their keys
_MOST_SPLITS = 16
# Of a program's queries, and of its keys. With its values, they fit in 99 KB of shared memory,
# which is the least that a GPU from Ampere on has.
_QUERY_BYTES, _KEY_BYTES = 2**15, 2**14


@triton.jit(do_not_specialize=["tiles", "table", "window", "splits"])
def _attend(  # type: ignore[no-untyped-def]
    queries,
    keys,
    values,
    tiles,
    table,
    partials,  # [tokens, heads, splits, VALUE]: each split's weighted sum of values
    totals,  # [tokens, heads, splits, 2]: its highest score, and its sum of weights
    token_stride,
    head_stride,
    scale,
    cap,
    window,
    splits,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # query heads for each of those
    HEADS: tl.constexpr,  # how many of a group one program takes
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAGE: tl.constexpr,
    CAPPED: tl.constexpr,
):
    tile, split = tiles + 4 * tl.program_id(0), tl.program_id(2)
    first, count = tl.load(tile), tl.load(tile + 1).to(tl.int32)
    start, pages = tl.load(tile + 2).to(tl.int32), table + tl.load(tile + 3)
    key_head, rows = tl.program_id(1) % KEY_HEADS, tl.arange(0, ROWS)
    in_group = tl.program_id(1) // KEY_HEADS * HEADS + rows % HEADS
    token, head, position = (
        first + rows // HEADS,
        key_head * GROUP + in_group,
        start + rows // HEADS,
    )
    is_real = (rows // HEADS < count) & (in_group < GROUP)
    in_key, in_value = tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
    query = tl.load(
        queries + (token * token_stride + head * head_stride)[:, None] + in_key[None, :],
        is_real[:, None] & (in_key < KEY)[None, :],
        other=0.0,
    )

    oldest = tl.maximum(start + 1 - window, 0)
    share = tl.cdiv(tl.cdiv(start + count - oldest, splits), COLUMNS) * COLUMNS
    low = oldest + split * share
    high = tl.minimum(low + share, start + count)
    highest = tl.full([ROWS], -1e30, tl.float32)
    weight = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, VALUE_BLOCK], tl.float32)
    for block in range(low, high, COLUMNS):
        at = block + tl.arange(0, COLUMNS)
        exists = at < high
        slot = (tl.load(pages + at // PAGE, exists, other=0) * PAGE + at % PAGE) * KEY_HEADS
        key = tl.load(
            keys + ((slot + key_head) * KEY)[:, None] + in_key[None, :],
            exists[:, None] & (in_key < KEY)[None, :],
            other=0.0,
        )
        value = tl.load(
            values + ((slot + key_head) * VALUE)[:, None] + in_value[None, :],
            exists[:, None] & (in_value < VALUE)[None, :],
            other=0.0,
        )
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if CAPPED:
            scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)  # tanh
        age = position[:, None] - at[None, :]
        scores = tl.where(exists[None, :] & (age >= 0) & (age < window), scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, fading = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        weight = weight * fading + tl.sum(weights, 1)
        mixed = tl.dot(
            weights.to(value.dtype), value, mixed * fading[:, None], input_precision="ieee"
        )
        highest = higher

    place = (token * (KEY_HEADS * GROUP) + head) * splits + split
    tl.store(totals + 2 * place, highest, is_real)
    tl.store(totals + 2 * place + 1, weight, is_real)
    tl.store(
        partials + (place * VALUE)[:, None] + in_value[None, :],
        mixed,
        is_real[:, None] & (in_value < VALUE)[None, :],
    )


@triton.jit(do_not_specialize=["splits"])
def _combine(  # type: ignore[no-untyped-def]
    partials,
    totals,
    sinks,
    result,
    splits,
    HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
):
    row, split, in_value = tl.program_id(0), tl.arange(0, SPLITS), tl.arange(0, VALUE_BLOCK)
    place, exists = row * splits + split, split < splits
    highest = tl.load(totals + 2 * place, exists, other=-1e30)
    top = tl.max(highest, 0)
    fading = tl.exp(highest - top)
    weight = tl.sum(tl.load(totals + 2 * place + 1, exists, other=0.0) * fading, 0)
    if sinks is not None:
        weight += tl.exp(tl.load(sinks + row % HEADS) - top)
    mixed = tl.load(
        partials + (place * VALUE)[:, None] + in_value[None, :],
        exists[:, None] & (in_value < VALUE)[None, :],
        other=0.0,
    )
    mean = tl.sum(mixed * fading[:, None], 0) / weight
    tl.store(result + row * VALUE + in_value, mean.to(result.dtype.element_ty), in_value < VALUE)


def attend_in_tiles(
    queries: Tensor, keys: Tensor, values: Tensor, layer: Layer, inputs: Inputs
) -> Tensor:
    queries = queries if queries.stride(2) == 1 else queries.contiguous()
    (tokens, heads, key_size), (_, key_heads, value_size) = queries.shape, values.shape
    key_block, value_block = (max(16, triton.next_power_of_2(n)) for n in (key_size, value_size))
    group = heads // key_heads
    head_bytes = max(key_block, value_block) * keys.itemsize
    fitting = max(1, _QUERY_BYTES // (head_bytes * tile_length(tokens)))
    together = min(4, triton.next_power_of_2(group), fitting)
    grid = len(inputs.tiles) // 4, key_heads * triton.cdiv(group, together)
    splits = max(1, min(_MOST_SPLITS, _PROGRAMS // (grid[0] * grid[1])))
    partials = queries.new_empty(tokens, heads, splits, value_size, dtype=torch.float32)
    totals = partials.new_empty(tokens, heads, splits, 2)
    with torch.cuda.device_of(keys):
        _attend[(*grid, splits)](
            *(queries, keys, values, inputs.tiles, inputs.table, partials, totals),
            *(queries.stride(0), queries.stride(1), layer.scale, layer.cap, layer.window or 2**30),
            splits,
            KEY_HEADS=key_heads,
            GROUP=group,
            HEADS=together,
            KEY=key_size,
            VALUE=value_size,
            KEY_BLOCK=key_block,
            VALUE_BLOCK=value_block,
            ROWS=max(16, tile_length(tokens) * together),
            COLUMNS=max(16, min(64, _KEY_BYTES // head_bytes)),
            PAGE=PAGE,
            CAPPED=bool(layer.cap),
            num_stages=2,
        )
        result = queries.new_empty(tokens, heads, value_size)
        _combine[(tokens * heads,)](
            *(partials, totals, layer.sinks, result, splits),
            HEADS=heads,
            VALUE=value_size,
            VALUE_BLOCK=value_block,
            SPLITS=_MOST_SPLITS if splits > 1 else 1,
            num_warps=1,
        )
    return result
