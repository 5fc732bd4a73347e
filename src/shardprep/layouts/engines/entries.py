"""How the plan's entries make up an engine's tensors.

The engines fuse Q, K and V, stack experts and pad the vocabulary. On any one rank, such a tensor
is the shares of several weights, end to end. So the plan keeps each weight as an entry, which is
read, checksummed and merged like any other, and only the file's header joins them.

An entry is named `KEY=SOURCE`: the engine's tensor, and the model's tensor that this piece of it
holds. `SOURCE.T` is transposed, `A|B` are side by side, and padding has no source.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import groupby

from shardprep.encodings.encoding import Encoding
from shardprep.geometry.axes import shape_of
from shardprep.geometry.plan import Plan
from shardprep.layouts.engines.views import Columns, GroupsInOrder
from shardprep.layouts.layout import Line
from shardprep.tensors.tensor import Tensor
from shardprep.tensors.transposed import Transposed

TRANSPOSED, BESIDE = ".T", "|"
_EXPERT = re.compile(r"=.*\.experts\.(\d+)\.")


def entry_name(key: str, source: str) -> str:
    return f"{key}={source}"


def key_of(name: str) -> str:
    return name.partition("=")[0]


def source_of(name: str) -> str:
    return name.partition("=")[2]


def lines_of(plan: Plan, rank: int, part: int) -> Iterator[Line]:
    for key, run in groupby(plan.parts[part], lambda index: key_of(plan.entries[index].name)):
        indices = list(run)
        entries = [plan.entries[index] for index in indices]
        shapes = [entry.pieces(plan.tp).shapes[rank] for entry in entries]
        shape = shapes[0]
        if not entries[0].name.endswith("="):  # a model's scalars make a vector
            shape = (sum(own[0] if own else 1 for own in shapes), *shape[1:])
        if experts := {found[1] for entry in entries if (found := _EXPERT.search(entry.name))}:
            shape = (len(experts), shape[0] // len(experts), *shape[1:])
        yield Line(key, shape, indices)


def sources_of(
    entries: Mapping[str, Tensor], encodings: Mapping[str, Encoding]
) -> dict[str, Tensor]:
    shapes = {
        name: shape_of(member.follow(encoding.shape))
        for weight, encoding in encodings.items()
        for name, member in zip(encoding.names(weight), encoding.members, strict=True)
    }
    sources: dict[str, Tensor] = {}
    for name, tensor in entries.items():
        source, start = source_of(name), 0
        if BESIDE in source:
            for member in source.split(BESIDE):
                sources[member] = Columns(tensor, start, shapes[member][-1])
                start += shapes[member][-1]
        elif source.endswith(TRANSPOSED):
            sources[source.removesuffix(TRANSPOSED)] = Transposed(tensor)
        elif source:
            sources[source] = tensor
    for weight, encoding in encodings.items():
        if (index := encoding.members[-1]).role == "spare":
            codes, *_, name = encoding.names(weight)
            inputs = encoding.shape[1]
            size = encoding.members[1].per(1) or inputs
            sources[name] = GroupsInOrder(index.dtype, inputs, size, sources[codes])
    return sources
