"""The modules that hold a packed weight, and send each product to Triton or to plain torch."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from shardprep.ops import act_order, plain, probe
from shardprep.ops.weight import PackedWeight, Routing

Product = Callable[[Tensor, Tensor | None, Routing | None], Tensor]

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class PackedMatrices(nn.Module):
    """Its buffers are integer views, which `to` moves and no cast to a float type changes."""

    order: Tensor | None

    def __init__(self, weight: PackedWeight, round_activations: bool = False) -> None:
        super().__init__()
        weight.check()
        self._inputs, self.round_activations = weight.inputs, round_activations
        weight, order = act_order.sort_inputs(weight)
        self.register_buffer("order", order)
        self._types = {name: member.dtype for name, member in weight.tensors.items()}
        for name, member in weight.tensors.items():
            integers = member.detach().view(_INTEGERS[member.element_size()])
            self.register_buffer(name, integers.contiguous())
        self._view_buffers(weight)

    def _view_buffers(self, weight: PackedWeight) -> None:
        views: dict[str, Any] = {
            name: self.get_buffer(name).view(dtype) for name, dtype in self._types.items()
        }
        self._weight = replace(weight, **views)
        self._launchers: dict[torch.dtype, Product] = {}

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        super()._apply(*arguments, **options)  # type: ignore[no-untyped-call]
        self._view_buffers(self._weight)
        return self

    @property
    def packed(self) -> PackedWeight:
        """With its inputs in the order given, which for act-order takes a copy."""
        if self.order is None:
            return self._weight
        return act_order.unsort_inputs(self._weight, self.order, self._inputs)

    def extra_repr(self) -> str:
        weight = self._weight
        return f"{weight.kind}, {weight.experts} x {weight.outputs} x {self._inputs}"

    def multiply(self, inputs: Tensor, bias: Tensor | None, routing: Routing | None) -> Tensor:
        """[tokens, K] to [tokens, N]; or with a routing, [tokens or pairs, K] to [pairs, N]."""
        if inputs.shape[1] != self._inputs:
            raise ValueError(f"Expected {self._inputs} inputs, and got {inputs.shape[1]}.")
        if not len(inputs):
            return inputs.new_empty(0, self._weight.outputs)
        bias = None if bias is None else bias.to(inputs)
        if torch.compiler.is_compiling():
            return self.plain_product(inputs, bias, routing)
        if torch.is_grad_enabled():
            result: Tensor = _PlainBackward.apply(self, inputs, bias, routing)  # type: ignore[no-untyped-call]
            return result
        return self.best_product(inputs, bias, routing)

    def best_product(self, inputs: Tensor, bias: Tensor | None, routing: Routing | None) -> Tensor:
        codes = self._weight.codes
        fits = codes.numel() and inputs.device == codes.device and inputs.dtype in _FAST_TYPES
        if not (fits and probe.has_triton(codes.device)):
            return self.plain_product(inputs, bias, routing)
        if inputs.dtype not in self._launchers:
            from shardprep.ops.triton.launch import Launcher

            launcher = Launcher(self._weight, self.order, inputs.dtype, self.round_activations)
            self._launchers[inputs.dtype] = launcher
        with torch.cuda.device_of(codes):
            return self._launchers[inputs.dtype](inputs, bias, routing)

    def plain_product(self, inputs: Tensor, bias: Tensor | None, routing: Routing | None) -> Tensor:
        if self.order is not None:
            inputs = act_order.reorder(inputs, self.order, routing)
        if routing is None:
            return plain.dense(inputs, self._weight, bias)
        return plain.routed(inputs, self._weight, bias, routing)


class PackedLinear(nn.Module):
    """[..., K] to [..., N], computed in the inputs' type."""

    bias: Tensor | None

    def __init__(
        self, weight: PackedWeight, bias: Tensor | None = None, *, round_activations: bool = False
    ) -> None:
        super().__init__()
        if weight.experts != 1 or (bias is not None and bias.shape != (weight.outputs,)):
            raise ValueError("A dense layer takes one matrix, and a bias for each of its rows.")
        self.out_features, self.in_features = weight.outputs, weight.inputs
        self.stack = PackedMatrices(weight, round_activations)
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias, requires_grad=False)
        self.register_parameter("bias", bias)

    def forward(self, inputs: Tensor) -> Tensor:
        leading = inputs.shape[:-1]
        rows = inputs.reshape(leading.numel(), inputs.shape[-1])
        return self.stack.multiply(rows, self.bias, None).view(*leading, self.out_features)


class _PlainBackward(torch.autograd.Function):
    """Keeps no dequantized weight for a backward pass that seldom comes, and redoes it then."""

    @staticmethod
    def forward(
        context: Any,
        stack: PackedMatrices,
        inputs: Tensor,
        bias: Tensor | None,
        routing: Routing | None,
    ) -> Tensor:
        # The product is linear, so its gradients don't depend on the values of these.
        context.shapes = [None if given is None else given.shape for given in (inputs, bias)]
        context.stack, context.routing = stack, routing
        return stack.best_product(inputs, bias, routing).detach()  # no view: callers add in place

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, bias = (
            None if shape is None else gradients[0].new_zeros(shape, requires_grad=True)
            for shape in context.shapes
        )
        with torch.enable_grad():
            context.stack.plain_product(inputs, bias, context.routing).backward(gradients[0])
        return None, *(None if given is None else given.grad for given in (inputs, bias)), None
