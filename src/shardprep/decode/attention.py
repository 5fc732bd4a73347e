"""Given a mask, `sdpa` copies each head of keys for every query head, and reads all of a cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from shardprep.ops.norms import has_triton

_NAME = "shardprep_step"
_NOT_IN_THE_KERNEL = ("position_bias", "softcap", "s_aux")
_LARGEST_HEAD = 256
_LARGEST_GROUP = {2: 64, 4: 32}  # by the type's size, so that a program fits in 99 KB


def _attention(
    layer: Any, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Any, **options: Any
) -> Any:
    mask, (_, heads, length, size) = attention_mask, keys.shape
    if not (
        has_triton(keys.device)
        and isinstance(mask, Tensor)
        and (mask.dtype, mask.shape[1:]) == (torch.bool, (1, 1, length))
        and queries.dtype == keys.dtype == values.dtype != torch.float64
        and max(size, values.shape[3]) <= _LARGEST_HEAD
        and queries.shape[1] // heads <= _LARGEST_GROUP[keys.itemsize]
        and all(options.get(name) is None for name in _NOT_IN_THE_KERNEL)
    ):
        return sdpa_attention_forward(layer, queries, keys, values, mask, **options)
    from shardprep.ops.triton.attention import attend

    scale = size**-0.5 if options.get("scaling") is None else float(options["scaling"])
    return attend(queries, keys, values, mask, scale), None


transformers.AttentionInterface.register(_NAME, _attention)
transformers.AttentionMaskInterface.register(_NAME, sdpa_mask)


@contextmanager
def attention_for_one_token(decoder: Any) -> Iterator[None]:
    config, before = decoder.config, decoder.config._attn_implementation
    try:
        if before == "sdpa" and decoder._supports_attention_backend:
            config._attn_implementation_internal = _NAME
        yield
    finally:
        config._attn_implementation_internal = before
