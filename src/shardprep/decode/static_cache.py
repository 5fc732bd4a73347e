"""Keys and values at fixed addresses. The cache that `generate` made holds views of them.

So that cache is right after every step, and whatever else uses or changes it works as ever.
"""

from typing import Any
from weakref import ref

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

_LEAST_GROWTH = 512


def capacity_for(length: int) -> int:
    """Room for one more token. It wastes at most a quarter, or the least growth."""
    growth = max(_LEAST_GROWTH, 2 ** length.bit_length() // 8)
    return (length // growth + 1) * growth


def filled(cache: Any) -> list[Any]:
    """Leaves out the stand-ins for layers that read another's keys, as in Gemma 4."""
    return [layer for layer in cache.layers if type(layer).__name__ != "DummyLayer"]


class FixedLayer(CacheLayerMixin):  # type: ignore[misc]
    """Its length is on the device, so no step's differs in Python. Windows are left to the mask."""

    is_compileable = True

    def __init__(self, keys: Tensor, values: Tensor, length: Tensor, is_sliding: bool) -> None:
        super().__init__()
        self.keys, self.values, self._length = keys, values, length
        self.is_sliding, self.is_initialized = is_sliding, True

    def lazy_initialization(self, *states: Tensor) -> None:
        """It is never empty."""

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.keys.index_copy_(2, self._length.view(1), keys)
        self.values.index_copy_(2, self._length.view(1), values)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_seq_length(self) -> Tensor:
        return self._length

    def get_max_length(self) -> int:
        return self.keys.shape[2]


class CacheArena:
    """The memory that all graphs share for their caches."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[int, str], Tensor] = {}
        self._tokens = 0
        self._tenant: ref[Any] | None = None
        self._lent: list[ref[Tensor]] = []
        self.layers: list[tuple[Tensor, Tensor]] = []  # [batch, heads, capacity, size]

    def has_room(self, batch: int, capacity: int) -> bool:
        """The first cache to move in sets the size. A larger one takes a new arena."""
        return batch * capacity <= self._tokens

    def holds(self, cache: Any) -> bool:
        """False once anything but a graph has changed it, as a beam search does."""
        mine = [tensor for layer in filled(cache) for tensor in (layer.keys, layer.values)]
        same = all(tensor is lent() for tensor, lent in zip(mine, self._lent, strict=False))
        return same and len(mine) == len(self._lent)

    def move_in(self, cache: Any, length: int, capacity: int) -> None:
        """A tensor at a time, so that the cache is never held twice."""
        self.layers, self._tenant = [], ref(cache)
        for index, layer in enumerate(filled(cache)):
            keys, values = (
                self._moved(layer, (index, name), length, capacity) for name in ("keys", "values")
            )
            self.layers.append((keys, values))
        self._tokens = max(self._tokens, len(self.layers[0][0]) * capacity)

    def _moved(self, layer: Any, place: tuple[int, str], length: int, capacity: int) -> Tensor:
        source = getattr(layer, place[1])
        batch, heads, held, size = source.shape
        shape = torch.Size((batch, heads, capacity, size))
        if place not in self._buffers:
            self._buffers[place] = source.new_empty(shape.numel())
        elif self._is_mine(source, place):
            source = source.clone()
        whole = self._buffers[place][: shape.numel()].view(shape).zero_()  # hidden, but not NaN
        setattr(layer, place[1], whole[:, :, length - held : length].copy_(source))
        return whole

    def _is_mine(self, tensor: Tensor | None, place: tuple[int, str]) -> bool:
        buffer = self._buffers.get(place)
        if tensor is None or buffer is None:
            return False
        return tensor.untyped_storage().data_ptr() == buffer.data_ptr()

    def lend(self, cache: Any, length: int) -> None:
        self._lent = []
        for layer, (keys, values) in zip(filled(cache), self.layers, strict=True):
            start = 0
            if layer.is_sliding:
                start, layer.cumulative_length = max(0, length - layer.sliding_window + 1), length
            layer.keys, layer.values = keys[:, :, start:length], values[:, :, start:length]
            self._lent += ref(layer.keys), ref(layer.values)

    def move_out(self) -> None:
        """A cache that outlives its call gets memory of its own."""
        cache, self._tenant, self._lent = self._tenant() if self._tenant else None, None, []
        try:
            for index, layer in enumerate(() if cache is None else filled(cache)):
                for name in ("keys", "values"):
                    if self._is_mine(tensor := getattr(layer, name), (index, name)):
                        setattr(layer, name, tensor.clone())
        except torch.OutOfMemoryError:  # then it keeps these buffers
            self._buffers, self._tokens, self.layers = {}, 0, []
