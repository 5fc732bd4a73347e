"""The product of float activations and int8 weights.

Widening one weight at a time for torch's ordinary product was the fastest of the maintained
kernels on a GPU; docs/performance.md has the comparison.
"""

import torch
from torch import Tensor
from torch.nn import functional


def int8_linear(inputs: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """`weight` is `[outputs, inputs]`, and `scales` has the type to compute in."""
    # Scaled first: sums of unscaled codes would overflow float16.
    return functional.linear(inputs.to(scales.dtype), torch.mul(weight, scales[:, None]), bias)
