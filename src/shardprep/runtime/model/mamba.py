"""What a Mamba-2 mixer needs beyond its share of the weights and its own counts."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardprep.geometry.axes import Heads
from shardprep.geometry.cuts import Cut
from shardprep.runtime.model.layers import summed
from shardprep.runtime.ranks.world import Group


def fit_mamba(mixer: Any, heads: Heads, projection: Cut | None, group: Group) -> None:
    """`projection` is the cut of `in_proj`'s outputs."""
    mixer.register_forward_pre_hook(_leave_training_mode)
    if group.size == 1 or projection is None:
        return
    if hasattr(mixer, "mup_vector"):  # Falcon-H1's factor for each of those outputs
        factors = [mixer.mup_vector[..., a:b] for a, b in projection.ranges[group.rank]]
        mixer.mup_vector = torch.cat(factors, dim=-1)
    if not hasattr(norm := getattr(mixer, "norm", None), "weight"):
        return
    groups, mine = _groups_of(norm), heads.of_rank(group.rank, group.size)[1]
    if group.size > groups:
        mixer.norm = _SpreadNorm(norm, groups, mine.start % groups, group)
    elif hasattr(norm, "n_groups"):
        mixer.norm.n_groups = len(mine)


def _leave_training_mode(mixer: nn.Module, _: object) -> None:
    """In that mode alone it may call one kernel that takes the norm's and `out_proj`'s weights.

    That would skip their sums over the ranks, and any decoding of the weights. The mixer has no
    dropout, so the mode changes nothing else.
    """
    mixer.training = False


def _groups_of(norm: Any) -> int:
    """The mixer's groups, or 1: older releases of Bamba and Granite norm all heads together."""
    width = len(norm.weight)
    return int(getattr(norm, "n_groups", width // getattr(norm, "group_size", width)))


class _SpreadNorm(nn.Module):
    """The gated RMS norm of a rank that holds only part of one of its `groups`, number `own`."""

    def __init__(self, original: Any, groups: int, own: int, group: Group) -> None:
        super().__init__()
        self.weight, self._epsilon = original.weight, original.variance_epsilon
        self._gate_is_last = getattr(original, "norm_before_gate", False)
        self._width, self._group = len(original.weight) // groups, group
        self._own, self._others = own, (own, groups - own - 1)

    def forward(self, inputs: Tensor, gate: Tensor) -> Tensor:
        gate = functional.silu(gate.float())
        wide = inputs.float() if self._gate_is_last else inputs.float() * gate
        squares = functional.pad(wide.square().sum(-1, keepdim=True), self._others)
        variance = summed(squares, self._group)[..., self._own, None] / self._width
        normed: Tensor = self.weight * (wide * torch.rsqrt(variance + self._epsilon))
        return (normed * gate if self._gate_is_last else normed).to(inputs.dtype)
