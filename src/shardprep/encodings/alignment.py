"""Deals an MLP's channels in whole groups and blocks, where its encodings have any."""

from collections.abc import Mapping
from dataclasses import replace
from math import gcd, lcm

from shardprep.encodings.encoding import Along, Encoding
from shardprep.families.blueprint import Blueprint
from shardprep.geometry.axes import Axis, Even, Packed


def aligned(blueprint: Blueprint, encodings: Mapping[str, Encoding]) -> Blueprint:
    """All axes of one length get one unit, since a module's weights must be cut alike."""
    units: dict[int, int] = {}
    for axes, encoding in {
        (blueprint.weights[n].axes, e) for n, e in encodings.items() if n in blueprint.weights
    }:
        for index, axis in enumerate(axes):
            pers = [
                along.per
                for member in encoding.members
                for along in member.axes
                if isinstance(along, Along) and along.axis == index and not along.copied
            ]
            for even in _evens(axis):
                unit = lcm(*(per // gcd(per, even.width) for per in pers))
                units[even.count] = lcm(units.get(even.count, 1), unit)
    if set(units.values()) <= {1}:
        return blueprint
    return blueprint.with_evens(lambda even: replace(even, unit=units.get(even.count, 1)))


def _evens(axis: int | Axis) -> list[Even]:
    if isinstance(axis, Packed):
        return [even for segment in axis.segments for even in _evens(segment)]
    return [axis] if isinstance(axis, Even) else []
