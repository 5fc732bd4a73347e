"""Attention over the pages, plugged in where transformers lets a model's attention be chosen."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from shardprep.decode.paged.layout import PAGE, Inputs


@dataclass(frozen=True)
class Layer:
    """What one call of attention asks for, on this rank."""

    key_shape: tuple[int, int]  # heads, and the size of each
    value_shape: tuple[int, int]
    dtype: torch.dtype
    scale: float
    window: int  # how many keys a query sees, its own included. 0 is all
    cap: float  # on the scores, through tanh. 0 is none
    sinks: Tensor | None  # [query heads]: a score that takes part in the softmax, with no value

    @property
    def bytes_per_token(self) -> int:
        heads, size = self.key_shape
        return heads * (size + self.value_shape[1]) * self.dtype.itemsize


# From queries [tokens, heads, size], and keys and values [slots, heads, size], to the same as the
# queries, with the values' size.
Attend = Callable[[Tensor, Tensor, Tensor, Layer, Inputs], Tensor]


def attend_plainly(
    queries: Tensor, keys: Tensor, values: Tensor, layer: Layer, inputs: Inputs
) -> Tensor:
    """One sequence at a time, in float32, on any device."""
    result = queries.new_zeros(*queries.shape[:2], values.shape[2])
    grouped = (queries.float() * layer.scale).unflatten(1, (keys.shape[1], -1)).permute(1, 2, 0, 3)
    key_pages, value_pages = keys.unflatten(0, (-1, PAGE)), values.unflatten(0, (-1, PAGE))
    first = entry = 0
    for span in inputs.spans:
        count, end = len(span.tokens), span.start + len(span.tokens)
        pages, own = inputs.table[entry : entry + len(span.pages)], slice(first, first + count)
        first, entry = first + count, entry + len(span.pages)
        oldest = max(0, span.start + 1 - layer.window) if layer.window else 0
        key, value = (
            stored.index_select(0, pages).flatten(0, 1)[oldest:end].transpose(0, 1).float()
            for stored in (key_pages, value_pages)
        )
        scores = grouped[:, :, own].flatten(1, 2) @ key.mT  # [key heads, group * count, keys]
        if layer.cap:
            scores = (scores / layer.cap).tanh_() * layer.cap
        scores = scores.view(-1, count, end - oldest)
        if count > 1:
            age = inputs.positions[own, None] - torch.arange(oldest, end, device=keys.device)
            scores.masked_fill_((age < 0) | (age >= (layer.window or end)), -torch.inf)
        if layer.sinks is not None:
            scores = torch.cat([scores, layer.sinks[:, None, None].expand(-1, count, 1)], -1)
        weights = scores.softmax(-1)[..., : end - oldest].reshape(len(key), -1, end - oldest)
        result[own] = (weights @ value).view(-1, count, values.shape[2]).transpose(0, 1)
    return result


class Pages:
    """The keys and values of every layer. Layers are told apart by the order of their calls."""

    def __init__(self, layers: list[Layer], count: int, device: torch.device) -> None:
        def slots(shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
            return torch.zeros(count * PAGE, *shape, dtype=dtype, device=device)

        self._stores = [
            (layer, slots(layer.key_shape, layer.dtype), slots(layer.value_shape, layer.dtype))
            for layer in layers
        ]

    def attention(self, attend: Attend, inputs: Inputs) -> Callable[..., tuple[Tensor, None]]:
        """For one forward pass, whose tensors are [1, heads, tokens, size]."""
        stores = iter(self._stores)

        def call(
            module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
        ) -> tuple[Tensor, None]:
            layer, keys, values = next(stores)
            for stored, new in ((keys, key), (values, value)):
                stored.index_copy_(0, inputs.slots, new[0].transpose(0, 1).to(layer.dtype))
            queries = query[0].transpose(0, 1).to(layer.dtype)
            return attend(queries, keys, values, layer, inputs)[None], None

        return call


class AttentionSwitch:
    """Swaps a model's attention for a while."""

    def __init__(self, model: Any) -> None:
        configs = (getattr(module, "config", None) for module in model.modules())
        self._configs = {id(c): c for c in configs if isinstance(c, transformers.PreTrainedConfig)}

    @contextmanager
    def set_to(self, name: str, attention: Callable[..., Any]) -> Iterator[None]:
        transformers.AttentionInterface.register(name, attention)
        before = [(config, config._attn_implementation) for config in self._configs.values()]
        for config, _ in before:
            config._attn_implementation_internal = name  # the public setter also sets the parts'
        try:
            yield
        finally:
            for config, own in before:
                config._attn_implementation_internal = own
