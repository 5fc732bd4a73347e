"""Stand-ins for transformers' experts modules, with packed weights."""

from typing import Any

import torch
from torch import Tensor, nn

from shardprep.ops.linear import PackedMatrices
from shardprep.ops.weight import PackedWeight, Routing

# All of the first product's rows, in the original's order; or the gate's and the up's, apart.
Up = PackedWeight | tuple[PackedWeight, PackedWeight]

_FLOAT_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")


class _Experts(nn.Module):
    """Shares all but the original's float weights, under the same names. It may free those."""

    def __init__(self, original: Any, up: Up, down: PackedWeight, frees: bool = True) -> None:
        super().__init__()
        for name, parameter in list(original.named_parameters(recurse=False)):
            if name not in _FLOAT_WEIGHTS:
                self.register_parameter(name, parameter)
            elif frees:
                delattr(original, name)
        for name, child in original.named_children():
            self.add_module(name, child)
        ups = up if isinstance(up, tuple) else (up,)
        if any(weight.experts != down.experts for weight in ups):
            raise ValueError("A mixture's stacks differ in their number of experts.")
        self.num_experts = down.experts
        self._ups, self.down = [PackedMatrices(weight) for weight in ups], PackedMatrices(down)
        for name, stack in zip(("up", "gate"), reversed(self._ups), strict=False):
            self.add_module(name, stack)
        self._is_interleaved = not getattr(original, "is_concatenated", True)

    def _first_product(self, tokens: Tensor, bias: Tensor | None, routing: Routing) -> Tensor:
        if len(self._ups) == 1:
            return self._ups[0].multiply(tokens, bias, routing)
        halves = [stack.multiply(tokens, None, routing) for stack in self._ups]
        both = torch.stack(halves, dim=2 if self._is_interleaved else 1).flatten(1)
        return both if bias is None else both + bias[routing.chosen].to(both.dtype)


class PackedExperts(_Experts):
    """For any class under transformers' `use_experts_implementation`, whose gating it calls."""

    def __init__(self, original: Any, up: Up, down: PackedWeight, frees: bool = True) -> None:
        super().__init__(original, up, down, frees)
        self._up_bias = "gate_up_proj_bias" if original.has_gate else "up_proj_bias"
        self._activate = original._apply_gate if original.has_gate else original.act_fn.__call__
        has_norm = getattr(original, "has_post_expert_norm", False)
        self._normalize = original._apply_post_expert_norm if has_norm else None

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        routing = Routing(top_k_index.flatten(), self.num_experts)
        inner = self._first_product(hidden_states, getattr(self, self._up_bias, None), routing)
        bias = getattr(self, "down_proj_bias", None)
        outputs = self.down.multiply(self._activate(inner), bias, routing)
        if self._normalize:
            outputs = self._normalize(outputs, routing.chosen)
        weighted: Tensor = outputs.unflatten(0, top_k_index.shape) * top_k_weights[..., None]
        return weighted.sum(1).to(hidden_states.dtype)


class PackedLlama4Experts(_Experts):
    """Llama 4 hands every expert a copy of every token, which is zero unless it was chosen."""

    act_fn: nn.Module

    def __init__(self, original: Any, up: Up, down: PackedWeight, top_k: int) -> None:
        super().__init__(original, up, down)
        self._top_k = top_k

    def forward(self, hidden_states: Tensor) -> Tensor:
        copies = hidden_states.unflatten(0, (self.num_experts, -1))  # [experts, tokens, hidden]
        chosen = copies.any(-1).float().topk(self._top_k, dim=0).indices
        places = chosen[..., None].expand(-1, -1, copies.shape[-1])
        routing = Routing(chosen.flatten(), self.num_experts)
        inner = self._first_product(copies.gather(0, places).flatten(0, 1), None, routing)
        gate, up = inner.chunk(2, dim=-1)
        outputs = self.down.multiply(up * self.act_fn(gate), None, routing)
        return torch.zeros_like(copies).scatter_(0, places, outputs.view_as(places)).flatten(0, 1)
