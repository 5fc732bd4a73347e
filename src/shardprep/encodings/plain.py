"""Floats: the weight is its own only member."""

from collections.abc import Mapping

from shardprep.encodings.encoding import Encoded, Matrix, Members, Writable
from shardprep.geometry.axes import Axes
from shardprep.tensors.cast import cast
from shardprep.tensors.tensor import Tensor


class Plain(Writable):
    name = "plain"

    def decode(self, members: Members) -> Tensor:
        return members[""]

    def encode(self, values: Tensor, dtype: str, name: str) -> Tensor:
        return cast(values.decoded if isinstance(values, Encoded) else values, dtype, name)

    def member_axes(self, axes: Axes) -> dict[str, Axes]:
        return {"": axes}

    def values(self, members: Mapping[str, Matrix]) -> Matrix:
        return members[""]


PLAIN = Plain()
