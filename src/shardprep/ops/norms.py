"""RMS norms and rotary positions: one kernel each with Triton, and plain torch without."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shardprep.ops import probe


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float
    offset: float  # added to the weight


def rms_norm(inputs: Tensor, norm: Norm) -> Tensor:
    if probe.has_triton(inputs.device):
        from shardprep.ops.triton import norms as kernels

        return kernels.rms_norm(inputs, *norm)
    return plain_rms_norm(inputs, norm).to(inputs.dtype)


def plain_rms_norm(inputs: Tensor, norm: Norm) -> Tensor:
    weight = norm.weight.float() + norm.offset
    return functional.rms_norm(inputs.float(), weight.shape, weight, norm.epsilon)


def rotate(
    queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor, norms: tuple[Norm, Norm] | None
) -> tuple[Tensor, Tensor]:
    """[batch, tokens, heads, size]. The two norms, which come first, differ only in weight."""
    if probe.has_triton(queries.device):
        from shardprep.ops.triton import norms as kernels

        return kernels.rotate(queries, keys, cos, sin, norms and (norms[0].weight, *norms[1]))
    first, second = norms or (None, None)
    return plain_rotate(queries, cos, sin, first), plain_rotate(keys, cos, sin, second)


def plain_rotate(heads: Tensor, cos: Tensor, sin: Tensor, norm: Norm | None) -> Tensor:
    wide = plain_rms_norm(heads, norm) if norm else heads.float()
    first, second = wide.chunk(2, -1)
    turned = wide * cos[:, :, None] + torch.cat([-second, first], -1) * sin[:, :, None]
    return turned.to(heads.dtype)
