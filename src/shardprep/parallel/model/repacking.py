"""From a rank's members, as their format stores them, to the one form that the kernels take."""

from collections.abc import Mapping, Sequence
from itertools import starmap
from math import gcd, prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardprep.base.dtypes import Array
from shardprep.encodings.encoding import Along, Encoding, Member, MemberRole, Target
from shardprep.geometry.axes import Axes, Coarse
from shardprep.ops.weight import PackedWeight, unpack_nibbles


class Share(NamedTuple):
    """One rank's share of an encoded weight."""

    encoding: Encoding
    target: Target
    axes: Axes
    rank: int
    tp: int

    def indices(self, axis: int, per: int = 1, copied: bool = False) -> Array:
        """Those that the rank has, along an axis with one for every `per` of the weight's."""
        whole = self.axes[axis]
        if isinstance(whole, int) or copied:
            return np.arange(-(-self.target.shape[axis] // per))
        return np.concatenate(
            [np.arange(0), *starmap(np.arange, Coarse(whole, per).ranges(self.rank, self.tp))]
        )

    def places(self, axis: int, per: int) -> Array:
        """For each of the rank's indices of the weight, which of a member's holds it."""
        return np.searchsorted(self.indices(axis, per), self.indices(axis) // per)


def repacked(share: Share, matrices: Sequence[Mapping[MemberRole, Tensor]]) -> PackedWeight:
    """Each of `matrices` is one weight's members. They are stacked in this order."""
    encoding, target = share.encoding, share.target
    inputs = len(share.indices(target.input_axis))
    grids = {
        member.role: _stacked([_grid(share, member, own[member.role]) for own in matrices])
        for member in encoding.members
        if member.role != "spare"
    }
    if encoding.kind == "float":
        return PackedWeight("float", grids["codes"], inputs)
    kind, codes = encoding.kind, _codes(share, grids["codes"])
    scaled = encoding.members[1]
    (rows, down), (columns, across) = (
        _tiles(share, scaled, axis) for axis in (target.output_axis, target.input_axis)
    )
    if "groups" in grids:
        across = None

    def tiled(grid: Tensor, down: Array | None) -> Tensor:
        return _select(_select(grid, 1, down), 2, across).expand(len(codes), -1, -1)

    scales = tiled(grids["scales"], down)
    scales = scales.view(torch.float8_e4m3fn) if scaled.dtype == "F8_E4M3" else scales
    scales = 1 / scales.float() if encoding.inverse_scales else scales
    zeros: Tensor | int | None = encoding.zero or None
    if member := encoding.member("zeros"):
        if member.dtype == "I32":
            zeros = tiled(_unpacked_zeros(share, member, grids["zeros"]), None)
        else:  # signed, where the kernels take unsigned ones
            zeros = tiled(grids["zeros"], down) + (encoding.zero or 128)
            kind, codes = ("uint8", codes ^ 128) if kind == "int8" else (kind, codes)
    factors = groups = None
    if "factor" in grids:
        factors = grids["factor"].float().flatten(1).expand(len(codes), 1)
        factors = 1 / factors if encoding.divides else factors
    if "groups" in grids:
        groups = grids["groups"].flatten(1).int()
    scales = scales.float() if scales.dtype == torch.float64 else scales
    return PackedWeight(kind, codes, inputs, scales, (rows, columns), zeros, factors, groups)


def _stacked(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def _grid(share: Share, member: Member, tensor: Tensor) -> Tensor:
    """As `[matrices, outputs, inputs]`, with a 1 where it does not vary. Bytes are unsigned."""
    order, alongs = share.encoding.order, [a for a in member.axes if isinstance(a, Along)]
    sizes = dict(zip(member.axes, tensor.shape, strict=True))
    along = {one.axis: sizes[one] for one in alongs}
    *stack, rows, columns = (along.get(axis, 1) for axis in order)
    tensor = tensor.reshape(prod(stack), rows, columns)
    tensor = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    return tensor if order[-1] == share.target.input_axis else tensor.mT


def _select(tensor: Tensor, dimension: int, index: Array | None) -> Tensor:
    if index is None or np.array_equal(index, np.arange(tensor.shape[dimension])):
        return tensor
    return tensor.index_select(dimension, torch.from_numpy(index.copy()).to(tensor.device))


def _tiles(share: Share, scales: Member, axis: int) -> tuple[int, Array | None]:
    """A tile length that fits the rank's share, and for each tile the scale that it repeats."""
    size = len(share.indices(axis))
    if (per := scales.per(axis)) is None:
        return max(1, size), None
    places = share.places(axis, per)
    length = gcd(per, *(np.flatnonzero(np.diff(places)) + 1).tolist())
    return length, places[::length]


def _bytes(words: Tensor) -> Tensor:
    flat = words.contiguous().view(-1).view(torch.uint8)
    return flat.view(*words.shape[:-1], words.shape[-1] * words.element_size())


def _lanes(share: Share, member: Member, axis: int) -> Array:
    """Where each of the rank's indices lies among the codes in its words."""
    per, lanes = member.per(axis) or 1, share.encoding.lanes
    within = share.indices(axis) % per
    found: Array = share.places(axis, per) * per + (np.array(lanes)[within] if lanes else within)
    return found


def _unpacked(share: Share, words: Tensor, lanes: Array) -> Tensor:
    """Along the last axis, to one byte for each code."""
    codes = _bytes(words)
    codes = unpack_nibbles(codes, 2 * codes.shape[-1]) if share.encoding.bits == 4 else codes
    return _select(codes, 2, lanes)


def _codes(share: Share, grid: Tensor) -> Tensor:
    member, target, bits = share.encoding.members[0], share.target, share.encoding.bits
    if member.per(target.output_axis) != 1:
        codes = _unpacked(share, grid.mT, _lanes(share, member, target.output_axis)).mT
    elif np.array_equal(lanes := _lanes(share, member, target.input_axis), np.arange(len(lanes))):
        return _bytes(grid)[..., : -(-len(lanes) * bits // 8)]
    else:
        codes = _unpacked(share, grid, lanes)
    if bits == 8:
        return codes
    codes = torch.nn.functional.pad(codes, (0, codes.shape[-1] % 2))
    return codes[..., ::2] | codes[..., 1::2] << 4


def _unpacked_zeros(share: Share, member: Member, grid: Tensor) -> Tensor:
    encoding, largest = share.encoding, 2**share.encoding.bits - 1
    if encoding.low_zeros == "word":
        grid = grid + 0xFFFFFFFF // largest
    zeros = _unpacked(share, grid.mT, _lanes(share, member, share.target.output_axis)).mT
    return (zeros + 1) & largest if encoding.low_zeros == "each" else zeros
