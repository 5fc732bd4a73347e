"""Linear layers that take the same input, as one product. Their weights become views of its."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import gcd
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardprep.ops.linear import PackedLinear
from shardprep.ops.stack import Stack
from shardprep.ops.weight import PackedWeight
from shardprep.parallel.model.linear import ShardLinear

Product = Callable[[Tensor], Tensor]


class Siblings:
    """Whichever is called first computes for all. The others must be given that very tensor."""

    def __init__(self, product: Product, widths: list[int]) -> None:
        self._product, self._widths = product, widths
        self._inputs: Tensor | None = None
        self._waiting: dict[int, Tensor] = {}

    def outputs_of(self, index: int, contiguous: bool, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs or index not in self._waiting:
            self._waiting = dict(enumerate(self._product(inputs).split(self._widths, -1)))
        outputs = self._waiting.pop(index)
        self._inputs = inputs if self._waiting else None
        return outputs.contiguous() if contiguous else outputs


def join(layers: Sequence[Any]) -> Siblings | None:
    """None if they are of kinds that don't go together."""
    if any("forward" in vars(layer) for layer in layers):
        return None
    if all(type(layer) is nn.Linear for layer in layers):
        return _join_floats(layers)
    if all(type(layer) is ShardLinear and layer.packed and not layer.sums for layer in layers):
        return _join_packed([layer.packed for layer in layers])
    return None


def _share(tensors: Sequence[Tensor]) -> Tensor:
    """Joins them, and frees their own memory."""
    whole = torch.cat([tensor.data for tensor in tensors])
    for tensor, view in zip(tensors, whole.split([len(t) for t in tensors]), strict=True):
        tensor.data = view
    return whole


def _shared_bias(layers: Sequence[Any]) -> Tensor | None:
    return None if layers[0].bias is None else _share([layer.bias for layer in layers])


def _bias_type(layer: Any) -> torch.dtype | None:
    return None if layer.bias is None else layer.bias.dtype


def _join_floats(layers: Sequence[nn.Linear]) -> Siblings | None:
    if len({(one.weight.dtype, one.weight.shape[1], _bias_type(one)) for one in layers}) > 1:
        return None
    weight = _share([layer.weight for layer in layers])
    product = partial(functional.linear, weight=weight, bias=_shared_bias(layers))
    return Siblings(product, [len(layer.weight) for layer in layers])


def _join_packed(layers: Sequence[PackedLinear]) -> Siblings | None:
    if any(layer.stack.order is not None for layer in layers):  # each sorts its inputs its own way
        return None
    weights, rounds = [layer.stack.packed for layer in layers], layers[0].stack._round_activations
    if len({(_form(w), _bias_type(one)) for w, one in zip(weights, layers, strict=True)}) > 1:
        return None
    whole, widths = _joined(weights), [weight.outputs for weight in weights]
    for name in ("codes", "scales", "zeros"):
        if isinstance(member := getattr(whole, name), Tensor):
            heights = [getattr(weight, name).shape[1] for weight in weights]
            if sum(heights) == member.shape[1]:
                views = zip(weights, member.split(heights, 1), strict=True)
                weights = [replace(weight, **{name: view}) for weight, view in views]
    for layer, weight in zip(layers, weights, strict=True):
        layer.stack = Stack(weight, rounds)
    return Siblings(PackedLinear(whole, _shared_bias(layers), round_activations=rounds), widths)


def _form(weight: PackedWeight) -> object:
    """All but its number of rows."""
    members = weight.codes, weight.scales, weight.zeros
    kinds = tuple((m.dtype, m.shape[2]) if isinstance(m, Tensor) else m for m in members)
    return weight.kind, weight.inputs, weight.tile[1], weight.factors is None, kinds


def _joined(weights: Sequence[PackedWeight]) -> PackedWeight:
    """Scales and factors are repeated as far as it takes for one tile to fit all."""
    first = weights[0]
    height = gcd(*(gcd(min(w.tile[0], w.outputs), w.outputs) for w in weights))

    def cat(name: str, rows_each: Callable[[Any], int], rows: int) -> Any:
        if not isinstance(member := getattr(first, name), Tensor):
            return member
        parts = []
        for weight in weights:
            part = getattr(weight, name)
            part = part.view(torch.uint8) if part.element_size() == 1 else part
            if (copies := rows_each(weight) // rows) > 1:
                part = part.repeat_interleave(copies, 1)[:, : weight.outputs // rows]
            parts.append(part)
        return torch.cat(parts, 1).view(member.dtype)

    def tile_height(weight: PackedWeight) -> int:
        return min(weight.tile[0], weight.outputs)

    def run_length(weight: PackedWeight) -> int:
        return weight.outputs // (1 if weight.factors is None else weight.factors.shape[1])

    return replace(
        first,
        codes=cat("codes", lambda _: 1, 1),
        scales=cat("scales", tile_height, height),
        zeros=cat("zeros", tile_height, height),
        factors=cat("factors", run_length, gcd(*map(run_length, weights))),
        tile=(height, first.tile[1]),
    )
