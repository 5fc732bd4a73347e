"""Sorts an act-order weight's inputs by group, so that neighbours share a scale again."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from shardprep.ops.weight import PackedWeight, Routing, unpack_nibbles

# Only layers that are cut along their inputs need any, and they are about a third of a model.
_MOST_PADDING = 0.08


def sort_inputs(weight: PackedWeight) -> tuple[PackedWeight, Tensor | None]:
    """Also gives int32 [E, new K]: the input that each column now takes, or -1 for none."""
    if weight.groups is None or weight.scales is None or not weight.codes.numel():
        return weight, None
    groups, order = weight.groups.long().sort(stable=True)
    columns = torch.arange(weight.inputs, device=groups.device)
    counts = groups.new_zeros(weight.experts, weight.scales.shape[2])
    counts.scatter_add_(1, groups, torch.ones_like(groups))
    size = int(counts.max())
    if counts.shape[1] == -(-weight.inputs // size) and bool((groups == columns // size).all()):
        weight = replace(weight, groups=None, tile=(weight.tile[0], size))
        if bool((order == columns).all()):
            return weight, None
    else:  # a rank has uneven parts of the groups: pad each to a whole number of runs
        for run in (16, 8, 4, 2, 1):
            padding = -counts % run
            width = weight.inputs + int(padding.sum(1).max())
            if width <= weight.inputs * (1 + _MOST_PADDING):
                break
        places = columns + (padding.cumsum(1) - padding).gather(1, groups)
        empty = order.new_full((weight.experts, width + -width % 32), -1)
        order = empty.scatter(1, places, order)
        groups = empty.scatter(1, places, groups).cummax(1).values.clamp(min=0)
        weight = replace(weight, groups=groups.int(), run=run)
    return replace(weight, codes=_gather(weight, order), inputs=order.shape[1]), order.int()


def unsort_inputs(weight: PackedWeight, order: Tensor, inputs: int) -> PackedWeight:
    places = order.argsort()[:, -inputs:]  # the padding sorts first
    groups = places // weight.tile[1] if weight.groups is None else weight.groups.gather(1, places)
    return replace(weight, codes=_gather(weight, places), inputs=inputs, groups=groups.int(), run=1)


def reorder(inputs: Tensor, order: Tensor, routing: Routing | None) -> Tensor:
    """The activations for a sorted weight. With a routing, they have a row for each pair."""
    if routing is not None:
        order = order[routing.chosen]
        inputs = inputs.repeat_interleave(len(order) // len(inputs), 0)
    places = order.clamp(min=0).long().expand(len(inputs), -1)
    return inputs.gather(1, places).masked_fill(order < 0, 0)


def _gather(weight: PackedWeight, order: Tensor) -> Tensor:
    codes = weight.codes.view(torch.uint8)
    places = order.clamp(min=0)[:, None].expand(-1, weight.outputs, -1)
    if weight.codes_per_byte == 1:
        return codes.gather(2, places)
    codes = unpack_nibbles(codes, weight.inputs).gather(2, places)
    codes = functional.pad(codes, (0, order.shape[1] % 2))
    return codes[..., ::2] | codes[..., 1::2] << 4
