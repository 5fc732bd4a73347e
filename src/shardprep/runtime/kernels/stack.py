"""Holds a packed weight in a model, and chooses the path for each product."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from shardprep.runtime.kernels import plain
from shardprep.runtime.kernels.routing import Routing
from shardprep.runtime.kernels.weight import PackedWeight

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Stack(nn.Module):
    """Its buffers are integer views, which `to` moves and no cast to a float type changes."""

    def __init__(self, weight: PackedWeight, round_activations: bool = False) -> None:
        super().__init__()
        weight.check()
        self._round_activations = round_activations
        members = {name: value for name, value in vars(weight).items() if isinstance(value, Tensor)}
        self._types = {name: member.dtype for name, member in members.items()}
        for name, member in members.items():
            integers = member.detach().view(_INTEGERS[member.element_size()])
            self.register_buffer(name, integers.contiguous())
        self._view_buffers(weight)

    def _view_buffers(self, weight: PackedWeight) -> None:
        views: dict[str, Any] = {
            name: self.get_buffer(name).view(dtype) for name, dtype in self._types.items()
        }
        self.packed = replace(weight, **views)

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        super()._apply(*arguments, **options)  # type: ignore[no-untyped-call]
        self._view_buffers(self.packed)
        return self

    def extra_repr(self) -> str:
        weight = self.packed
        return f"{weight.kind}, {weight.experts} x {weight.outputs} x {weight.inputs}"

    def multiply(self, inputs: Tensor, bias: Tensor | None, routing: Routing | None) -> Tensor:
        """[tokens, K] to [tokens, N]; or with a routing, [tokens or pairs, K] to [pairs, N]."""
        weight = self.packed
        if inputs.shape[1] != weight.inputs:
            raise ValueError(f"Expected {weight.inputs} inputs, and got {inputs.shape[1]}.")
        if not len(inputs):
            return inputs.new_empty(0, weight.outputs)
        bias = None if bias is None else bias.to(inputs.dtype)
        if routing is None:
            return plain.dense(inputs, weight, bias)
        return plain.routed(inputs, weight, bias, routing)
