"""Finds the RMS norms that one kernel can stand in for. Each family has a class of its own."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardprep.ops.norms import Norm, plain_rms_norm, rms_norm

_EPSILONS = ("variance_epsilon", "eps")


def find_norms(model: nn.Module) -> dict[nn.Module, Norm]:
    offsets: dict[object, float | None] = {}
    norms = {}
    for module in model.modules():
        weight, names = module._parameters.get("weight"), vars(module)
        epsilon = next((names[name] for name in _EPSILONS if name in names), None)
        is_bare = len(module._parameters) == 1 and not (module._modules or module._buffers)
        if not (type(module).__name__.endswith("RMSNorm") and is_bare and "forward" not in names):
            continue
        if weight is None or weight.ndim != 1 or not isinstance(epsilon, float):
            continue
        settings = ascii([item for item in names.items() if not item[0].startswith("_")])
        kind = type(module), len(weight), settings
        if kind not in offsets:
            offsets[kind] = _offset_of(module, len(weight), epsilon)
        if (offset := offsets[kind]) is not None:
            norms[module] = Norm(weight, epsilon, offset)
    return norms


def _offset_of(module: nn.Module, width: int, epsilon: float) -> float | None:
    """By trying it on large rows, and on some as small as epsilon. None if neither fits."""
    noise = partial(torch.randn, generator=torch.Generator().manual_seed(0), device="cpu")
    sizes = torch.tensor([epsilon**0.5, 1, 1000], device="cpu")
    inputs, weight = noise(1, 3, width).float() * sizes[:, None].float(), noise(width).float()
    trial = copy.copy(module)
    trial._parameters = {"weight": nn.Parameter(weight, requires_grad=False)}
    try:
        outputs = trial.forward(inputs)
    except TypeError:  # it takes a gate too
        return None
    for offset in (0.0, 1.0):
        expected = plain_rms_norm(inputs, Norm(weight, epsilon, offset))
        if outputs.shape == inputs.shape and torch.allclose(outputs, expected, 1e-5, 1e-5):
            return offset
    return None


def fused_norm(module: nn.Module, norm: Norm) -> Callable[..., Tensor]:
    own = module.forward

    def forward(*args: Any, **kwargs: Any) -> Tensor:
        # With mixed types, the classes differ in which one they return.
        usual = len(args) == 1 and not kwargs and args[0].dtype == norm.weight.dtype
        if usual and args[0].shape[-1] == len(norm.weight) and args[0].numel():
            return rms_norm(args[0], norm)
        outputs: Tensor = own(*args, **kwargs)
        return outputs

    return forward
