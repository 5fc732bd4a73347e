"""Causal attention over a cache: one kernel with Triton, and plain torch without."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shardprep.ops import probe

_LARGEST_HEAD_BYTES = 2048  # for which the kernel's smallest tile fits in shared memory


class AttentionSpec(NamedTuple):
    scale: float
    window: int = 0  # how many keys a query sees, its own included. 0 is all
    cap: float = 0.0  # on the scores, through tanh. 0 is none
    sinks: Tensor | None = None  # [query heads]: a score in the softmax that has no value


class PagedQueries(NamedTuple):
    """Which sequence each query belongs to. A tile is a run of one sequence's queries."""

    tiles: Tensor  # [tiles, 4]: its first query, their number, its first position, its first entry
    table: Tensor  # an entry for each page of each sequence in turn
    tile_length: int  # the most queries in one. For the kernel, a power of two up to 16


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, spec: AttentionSpec, seen: PagedQueries | Tensor
) -> Tensor:
    """Queries and the result are [tokens, heads, size]; the cache is [pages, heads, page, size].

    `seen` may be a mask instead, of booleans [tokens, page]. Then each token has the page of its
    own index, and only the spec's scale applies. Keys and values have one order in memory.
    """
    head_bytes = max(keys.shape[3], values.shape[3]) * keys.itemsize
    if head_bytes <= _LARGEST_HEAD_BYTES and keys.itemsize <= 4 and probe.has_triton(keys.device):
        from shardprep.ops.triton import attention as kernels

        return kernels.attend(queries, keys, values, spec, seen)
    return plain_attend(queries, keys, values, spec, seen)


def plain_attend(
    queries: Tensor, keys: Tensor, values: Tensor, spec: AttentionSpec, seen: PagedQueries | Tensor
) -> Tensor:
    grouped = queries.unflatten(1, (keys.shape[1], -1))  # [tokens, key heads, group, size]
    if isinstance(seen, Tensor):  # a group passes for as many tokens, so that no key is copied
        mask = seen[:, None, None]
        mixed = functional.scaled_dot_product_attention(
            grouped, keys, values, mask, scale=spec.scale
        )
        return mixed.flatten(1, 2)
    grouped = (grouped.float() * spec.scale).permute(1, 2, 0, 3)
    result = queries.new_zeros(*queries.shape[:2], values.shape[3])
    for first, count, start, entry in seen.tiles.tolist():
        if not count:
            continue
        own, end = slice(first, first + count), start + count
        oldest = max(0, start + 1 - spec.window) if spec.window else 0
        pages = seen.table[entry : entry - (-end // keys.shape[2])]
        key, value = (
            stored.transpose(1, 2).index_select(0, pages).flatten(0, 1)[oldest:end].transpose(0, 1)
            for stored in (keys, values)
        )
        scores = grouped[:, :, own].flatten(1, 2) @ key.float().mT
        if spec.cap:
            scores = (scores / spec.cap).tanh_() * spec.cap
        scores = scores.view(-1, count, end - oldest)  # [query heads, queries, keys]
        if count > 1:
            positions = torch.arange(oldest, end, device=keys.device)
            age = positions[-count:, None] - positions
            scores.masked_fill_((age < 0) | (age >= (spec.window or end)), -torch.inf)
        if spec.sinks is not None:
            scores = torch.cat([scores, spec.sinks[:, None, None].expand(-1, count, 1)], -1)
        weights = scores.softmax(-1)[..., : end - oldest].reshape(len(key), -1, end - oldest)
        result[own] = (weights @ value.float()).view(-1, count, values.shape[3]).transpose(0, 1)
    return result
