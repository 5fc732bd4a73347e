"""What a Mamba-2 mixer needs beyond its share of the weights and its own counts."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardprep.geometry.axes import Heads
from shardprep.geometry.cuts import Cut
from shardprep.parallel.model.layers import summed
from shardprep.parallel.ranks.world import Group


def fit_mamba(mixer: Any, heads: Heads, projection: Cut | None, group: Group) -> None:
    """`projection` is the cut of `in_proj`'s outputs."""
    mixer.register_forward_pre_hook(_leave_training_mode)
    if projection and hasattr(mixer, "mup_vector"):  # Falcon-H1's factor for each of those outputs
        factors = [mixer.mup_vector[..., a:b] for a, b in projection.ranges[group.rank]]
        mixer.mup_vector = torch.cat(factors, dim=-1)
    if hasattr(getattr(mixer, "norm", None), "weight"):
        mixer.norm = _GatedNorm(mixer.norm, heads, group)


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


class _GatedNorm(nn.Module):
    """The RMS norm of each group of heads. With more ranks than groups, a rank has part of one.

    It also stands in for whole groups: before transformers 5.23, Falcon-H1's own mixes up the rows
    of a batch as it decodes.
    """

    def __init__(self, original: Any, heads: Heads, group: Group) -> None:
        super().__init__()
        self.weight, self._epsilon = original.weight, original.variance_epsilon
        self._gate_is_last = getattr(original, "norm_before_gate", False)
        self._count, self._group = _groups_of(original), group
        self._width = len(original.weight) // self._count
        self._own = heads.of_rank(group.rank, group.size)[1].start % self._count

    def forward(self, inputs: Tensor, gate: Tensor) -> Tensor:
        gate = functional.silu(gate.float())
        wide = inputs.float() if self._gate_is_last else inputs.float() * gate
        wide = wide.unflatten(-1, (-1, min(self._width, wide.shape[-1])))
        squares = wide.square().sum(-1)  # [..., this rank's groups]
        if self._group.size > self._count:
            in_place = functional.pad(squares, (self._own, self._count - self._own - 1))
            squares = summed(in_place, self._group)[..., self._own, None]
        scales = torch.rsqrt(squares / self._width + self._epsilon)
        normed: Tensor = self.weight * (wide * scales[..., None]).flatten(-2)
        return (normed * gate if self._gate_is_last else normed).to(inputs.dtype)
