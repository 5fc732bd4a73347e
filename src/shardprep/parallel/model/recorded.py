"""Any division of channels or tokens will do, so a load takes the one that the manifest records.

Heads must be where today's rule puts them, since the model's modules count on that.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate

from shardprep.encodings.encoding import Encoding
from shardprep.families.blueprint import Blueprint
from shardprep.geometry.axes import Coarse, Even
from shardprep.geometry.plan import Plan


def as_recorded(blueprint: Blueprint, encodings: Mapping[str, Encoding], plan: Plan) -> Blueprint:
    """All axes of one length are cut alike. A scale that two ranks share does not show where."""
    axes = {name: weight.axes for name, weight in blueprint.weights.items()}
    for name in encodings.keys() & axes.keys():
        whole, encoding = axes.pop(name), encodings[name]
        axes |= zip(encoding.names(name), (m.follow(whole) for m in encoding.members), strict=True)
    bounds: dict[int, tuple[int, ...]] = {}
    for own, cut in {(axes.get(entry.name, ()), entry.cut) for entry in plan.entries}:
        if cut and cut.axis < len(own):
            axis = own[cut.axis]
            even, per = (axis.fine, axis.per) if isinstance(axis, Coarse) else (axis, 1)
            sizes = [per * sum(stop - start for start, stop in ranges) for ranges in cut.ranges]
            if isinstance(even, Even) and 0 <= sum(sizes) - even.size < per:
                ends = accumulate(sizes, initial=0)
                bounds[even.count] = tuple(min(even.count, end // even.width) for end in ends)
    return blueprint.with_evens(lambda even: replace(even, bounds=bounds.get(even.count, ())))
