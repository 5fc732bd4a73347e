"""Float experts through the products of packed ones, which never ask the host where tokens go."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardprep.ops.experts import PackedExperts
from shardprep.ops.weight import PackedWeight


def fused_experts(experts: Any) -> Callable[..., Tensor] | None:
    if not hasattr(experts, "has_gate") or "forward" in vars(experts):  # else packed already
        return None
    up = experts.gate_up_proj if experts.has_gate else experts.up_proj
    weights = [_by_rows(weight, experts.is_transposed) for weight in (up, experts.down_proj)]
    donor = copy.copy(experts)  # which gives up its weights
    donor._parameters = dict(experts._parameters)
    return PackedExperts(donor, *weights).forward


def _by_rows(weight: Tensor, is_transposed: bool) -> PackedWeight:
    """A transposed weight keeps its shape and values, and changes its order in memory."""
    rows = (weight.data.mT if is_transposed else weight.data).contiguous()
    weight.data = rows.mT if is_transposed else rows
    return PackedWeight("float", rows, rows.shape[2])
