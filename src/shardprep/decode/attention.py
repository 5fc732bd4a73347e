"""Plugs our attention in where transformers lets a model's attention be chosen."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from shardprep.ops.attention import AttentionSpec, attend

_BEYOND_A_MASK = ("position_bias", "softcap", "s_aux")


class AttentionLayer(NamedTuple):
    """What one call of attention asks for, and keeps in a cache, on this rank."""

    spec: AttentionSpec
    key_heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype

    @property
    def bytes_per_token(self) -> int:
        return self.key_heads * (self.key_size + self.value_size) * self.dtype.itemsize


class AttentionSwitch:
    """Swaps a model's attention for a while."""

    def __init__(self, model: Any) -> None:
        configs = (getattr(module, "config", None) for module in model.modules())
        self._configs = {id(c): c for c in configs if isinstance(c, transformers.PreTrainedConfig)}

    @contextmanager
    def set_to(self, name: str, attention: Callable[..., Any], mask: Any = None) -> Iterator[None]:
        """With no function for the `mask`, transformers makes none."""
        transformers.AttentionInterface.register(name, attention)
        if mask:
            transformers.AttentionMaskInterface.register(name, mask)
        before = [(config, config._attn_implementation) for config in self._configs.values()]
        try:
            for config, _ in before:  # `set_attn_implementation` is too slow for every step
                config._attn_implementation_internal = name
            yield
        finally:
            for config, own in before:
                config._attn_implementation_internal = own


def attention_by_mask(decoder: Any) -> AbstractContextManager[None]:
    """For one token. `sdpa` would copy each key for every query head, and read all of a cache."""
    if decoder.config._attn_implementation == "sdpa" and decoder.is_backend_compatible():
        return AttentionSwitch(decoder).set_to("shardprep_step", _attend_by_mask, sdpa_mask)
    return nullcontext()


def _attend_by_mask(
    layer: Any, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Any, **options: Any
) -> Any:
    mask, (batch, heads, length, size) = attention_mask, keys.shape
    if not (
        isinstance(mask, Tensor)
        and (mask.dtype, mask.shape) == (torch.bool, (batch, 1, 1, length))
        and queries.dtype == keys.dtype == values.dtype
        and heads == values.shape[1] > 0
        and all(options.get(name) is None for name in _BEYOND_A_MASK)
    ):
        return sdpa_attention_forward(layer, queries, keys, values, mask, **options)
    spec = AttentionSpec(
        size**-0.5 if options.get("scaling") is None else float(options["scaling"])
    )
    mixed = attend(queries[:, :, 0], keys.contiguous(), values.contiguous(), spec, mask[:, 0, 0])
    return mixed[:, None], None
