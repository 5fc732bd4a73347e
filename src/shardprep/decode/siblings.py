"""Linear layers that take the same input, as one product. Their weights become views of its."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardprep.ops.linear import PackedLinear, PackedMatrices
from shardprep.ops.weight import joined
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
    if len({getattr(getattr(layer, "bias", None), "dtype", None) for layer in layers}) > 1:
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


def _join_floats(layers: Sequence[nn.Linear]) -> Siblings | None:
    if len({(one.weight.dtype, one.weight.shape[1]) for one in layers}) > 1:
        return None
    weight = _share([layer.weight for layer in layers])
    product = partial(functional.linear, weight=weight, bias=_shared_bias(layers))
    return Siblings(product, [len(layer.weight) for layer in layers])


def _join_packed(layers: Sequence[PackedLinear]) -> Siblings | None:
    if any(layer.stack.order is not None for layer in layers):  # each sorts its inputs its own way
        return None
    weights, rounds = [layer.stack.packed for layer in layers], layers[0].stack.round_activations
    if not (whole := joined(weights, 1)):
        return None
    for name in whole.tensors.keys() - {"factors"}:
        heights = [weight.tensors[name].shape[1] for weight in weights]
        if sum(heights) == whole.tensors[name].shape[1]:  # none was repeated
            views = zip(weights, getattr(whole, name).split(heights, 1), strict=True)
            weights = [replace(weight, **{name: view}) for weight, view in views]
    for layer, weight in zip(layers, weights, strict=True):
        layer.stack = PackedMatrices(weight, rounds)
    product = PackedLinear(whole, _shared_bias(layers), round_activations=rounds)
    return Siblings(product, [weight.outputs for weight in weights])
