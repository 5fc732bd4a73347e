"""One decoding step, for one batch size and one size of cache, on inputs at fixed addresses."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.utils._pytree import tree_map_only

from shardprep.decode import capture
from shardprep.decode.cache import Arena, FixedLayer, filled
from shardprep.parallel.ranks.collectives import Collectives, Issued


class Request(NamedTuple):
    """The arguments of a forward pass."""

    inputs: dict[str, Any]  # apart from the next two
    mask: Any
    cache: Any
    cache_name: str
    length: int  # of the cache

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Request | None":
        """None unless it adds one token to a cache."""
        inputs = dict(arguments)
        name = next((k for k, v in inputs.items() if isinstance(v, transformers.Cache)), None)
        ids = inputs.get("input_ids", inputs.get("decoder_input_ids"))
        if name is None or ids is None or ids.shape[1] != 1:
            return None
        mask, cache = inputs.pop("attention_mask", None), inputs.pop(name)
        if isinstance(kinds := inputs.get("mm_token_type_ids"), Tensor):
            inputs["mm_token_type_ids"] = kinds[..., -1:]  # older transformers passes all tokens'
        length = int(cache.get_seq_length())
        return cls(inputs, mask, cache, name, length) if length else None

    @property
    def batch(self) -> int:
        return len(self.inputs["input_ids"])

    @property
    def form(self) -> object:
        """All that a graph takes to be fixed."""
        return tuple(
            (name, (value.shape, value.dtype) if isinstance(value, Tensor) else value)
            for name, value in self.inputs.items()
        )


class Step:
    def __init__(self, request: Request, arena: Arena, capacity: int) -> None:
        self.capacity, self._cache_name = capacity, request.cache_name
        device = arena.layers[0][0].device
        self._inputs = {
            name: value.to(device, copy=True) if isinstance(value, Tensor) else value
            for name, value in request.inputs.items()
        }
        self._mask = torch.zeros(request.batch, capacity, dtype=torch.long, device=device)
        self._length = self._mask.new_zeros(())
        fixed = {
            layer: FixedLayer(keys, values, self._length, layer.is_sliding)
            for (keys, values), layer in zip(arena.layers, filled(request.cache), strict=True)
        }
        layers = [fixed.get(layer, layer) for layer in request.cache.layers]
        self._cache = transformers.Cache(layers=layers)
        self._graph: Any = None
        self._outputs: Any = None
        self._issued: Issued = []

    def take(self, request: Request, follows_the_last: bool) -> None:
        for name, value in request.inputs.items():
            if isinstance(value, Tensor):
                self._inputs[name].copy_(value)
        if not follows_the_last:
            self._mask.zero_()
        self._mask[:, : request.length + 1] = 1 if request.mask is None else request.mask
        self._length.fill_(request.length)

    def run(self, forward: Callable[..., Any]) -> Any:
        return forward(**self._inputs, attention_mask=self._mask, **{self._cache_name: self._cache})

    def capture(self, forward: Callable[..., Any], collectives: Collectives, pool: Any) -> None:
        with collectives.apart() as self._issued:
            self._graph, self._outputs = capture.capture(
                lambda: self.run(forward), self._mask.device, pool
            )

    @property
    def pool(self) -> Any:
        return self._graph.pool()

    def replay(self, collectives: Collectives) -> Any:
        # First, in case the launch blocks: a rank that has failed follows this list.
        collectives.issued.extend(self._issued)
        self._graph.replay()
        return tree_map_only(Tensor, Tensor.clone, self._outputs)
