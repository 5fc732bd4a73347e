"""Attention over a cache. Its launches depend only on shapes, and no hidden key is read."""

from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

if TYPE_CHECKING:
    from shardprep.ops.attention import AttentionSpec, PagedQueries

_PROGRAMS = 512  # enough to fill a GPU. With fewer tiles than that, they split their keys
_MOST_SPLITS = 32
# Of a program's queries, and of its keys. With its values, they fit in 99 KB of shared memory,
# which is the least that a GPU from Ampere on has.
_QUERY_BYTES, _KEY_BYTES = 2**15, 2**14


@triton.jit(
    do_not_specialize=["page_rows", "head_rows", "length", "window"],
    do_not_specialize_on_alignment=["tiles", "table"],
)
def _attend(
    queries, keys, values, tiles, table, mask, partials, totals,
    token_stride, head_stride, page_rows, head_rows, length, scale, cap, window,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, HEADS: tl.constexpr, TOKEN_ROWS: tl.constexpr,
    KEY: tl.constexpr, VALUE: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PAGE: tl.constexpr, CAPPED: tl.constexpr,
):  # fmt: skip
    """One program takes a tile, HEADS of the GROUP that share keys, and every nth block of those.

    It leaves its weighted sum of values in `partials`, and its highest score and its sum of weights
    in `totals`. The cache's strides count rows, each of which is one key or one value.
    """
    split, splits = tl.program_id(2), tl.num_programs(2)
    if mask is None:
        tile = tiles + 4 * tl.program_id(0)
        first, count = tl.load(tile), tl.load(tile + 1).to(tl.int32)
        start, pages = tl.load(tile + 2).to(tl.int32), table + tl.load(tile + 3)
    else:
        first, count, start = tl.program_id(0).to(tl.int64), 1, length - 1
    key_head, rows = tl.program_id(1) % KEY_HEADS, tl.arange(0, ROWS)
    in_group, in_tile = tl.program_id(1) // KEY_HEADS * HEADS + rows % HEADS, rows // HEADS
    token, head = first + in_tile, key_head * GROUP + in_group
    is_real = (in_tile < count) & (in_group < GROUP)
    k, v = tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
    queries += (token * token_stride + head * head_stride)[:, None]
    query = tl.load(queries + k, is_real[:, None] & (k < KEY), 0.0)

    oldest = tl.maximum(start + 1 - window, 0)
    highest, weight = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, VALUE_BLOCK], tl.float32)
    for block in range(oldest + split * COLUMNS, start + count, splits * COLUMNS):
        at = block + tl.arange(0, COLUMNS)
        exists = at < start + count
        if mask is None:
            row = tl.load(pages + at // PAGE, exists, 0) * page_rows + at % PAGE * TOKEN_ROWS
        else:
            exists = tl.load(mask + first * length + at, exists, 0) != 0
            row = first * page_rows + at * TOKEN_ROWS
        stored = (row + key_head * head_rows)[:, None]
        key = tl.load(keys + stored * KEY + k, exists[:, None] & (k < KEY), 0.0)
        value = tl.load(values + stored * VALUE + v, exists[:, None] & (v < VALUE), 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if CAPPED:
            scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)  # tanh
        age = (start + in_tile)[:, None] - at
        scores = tl.where(exists & (age >= 0) & (age < window), scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, fading = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        highest, weight = higher, weight * fading + tl.sum(weights, 1)
        mixed *= fading[:, None]
        mixed = tl.dot(weights.to(value.dtype), value, mixed, input_precision="ieee")

    place = (token * (KEY_HEADS * GROUP) + head) * splits + split
    tl.store(totals + 2 * place, highest, is_real)
    tl.store(totals + 2 * place + 1, weight, is_real)
    tl.store(partials + place[:, None] * VALUE + v, mixed, is_real[:, None] & (v < VALUE))


@triton.jit(do_not_specialize=["splits"])
def _combine(
    partials, totals, sinks, result, splits,
    HEADS: tl.constexpr, VALUE: tl.constexpr, VALUE_BLOCK: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    row, split, v = tl.program_id(0), tl.arange(0, SPLITS), tl.arange(0, VALUE_BLOCK)
    place, exists = row * splits + split, split < splits
    highest = tl.load(totals + 2 * place, exists, -1e30)
    top = tl.max(highest, 0)
    fading = tl.exp(highest - top)
    weight = tl.sum(tl.load(totals + 2 * place + 1, exists, 0.0) * fading, 0)
    if sinks is not None:
        weight += tl.exp(tl.load(sinks + row % HEADS) - top)
    mixed = tl.load(partials + place[:, None] * VALUE + v, exists[:, None] & (v < VALUE), 0.0)
    mean = tl.sum(mixed * fading[:, None], 0) / tl.maximum(weight, 1e-30)
    tl.store(result + row * VALUE + v, mean, v < VALUE)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    spec: "AttentionSpec",
    seen: "PagedQueries | Tensor",
) -> Tensor:
    queries = queries if queries.stride(2) == 1 else queries.contiguous()
    (tokens, heads, key_size), (_, key_heads, page, value_size) = queries.shape, values.shape
    if isinstance(seen, Tensor):
        tiles, table, mask, tile_length = None, None, seen.contiguous().view(torch.uint8), 1
    else:
        (tiles, table, tile_length), mask = seen, None
    blocks = [max(16, triton.next_power_of_2(size)) for size in (key_size, value_size)]
    group, head_bytes = heads // key_heads, max(blocks) * keys.itemsize
    rows = min(max(16, 4 * tile_length), _QUERY_BYTES // head_bytes)
    together = min(triton.next_power_of_2(group), rows // tile_length)
    grid = tokens if tiles is None else len(tiles), key_heads * triton.cdiv(group, together)
    splits = max(1, min(_MOST_SPLITS, _PROGRAMS // (grid[0] * grid[1])))
    partials = queries.new_empty(tokens, heads, splits, value_size, dtype=torch.float32)
    totals = partials.new_empty(tokens, heads, splits, 2)
    result, padded = queries.new_empty(tokens, heads, value_size), triton.next_power_of_2(splits)
    page_rows, head_rows, token_rows = (stride // key_size for stride in keys.stride()[:3])
    with torch.cuda.device_of(keys):
        _attend[(*grid, splits)](
            *(queries, keys, values, tiles, table, mask, partials, totals, *queries.stride()[:2]),
            *(page_rows, head_rows, page, spec.scale, spec.cap, spec.window or 2**30),
            *(key_heads, group, together, token_rows, key_size, value_size, *blocks),
            ROWS=max(16, tile_length * together),
            COLUMNS=max(16, min(64, _KEY_BYTES // head_bytes)),
            PAGE=page if mask is None else 0,  # a mask's is any length, and needs no new kernel
            CAPPED=bool(spec.cap),
            num_stages=2,
            enable_fp_fusion=True,
        )
        _combine[(tokens * heads,)](
            *(partials, totals, spec.sinks, result, splits, heads, value_size, blocks[1], padded),
            num_warps=max(1, padded // 8),
            enable_fp_fusion=True,
        )
    return result
