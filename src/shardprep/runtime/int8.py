"""The product of float activations and int8 weights."""

import torch
from torch import Tensor
from torch.nn import functional


def int8_linear(inputs: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """`weight` is `[outputs, inputs]`, and `scales` has the type to compute in."""
    return functional.linear(inputs.to(scales.dtype), torch.mul(weight, scales[:, None]), bias)
