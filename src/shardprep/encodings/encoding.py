"""A logical weight is matched and cut once. Its encoding says which tensors stand for it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, TypeVar

from shardprep.base.dtypes import Array
from shardprep.base.errors import ShardprepError
from shardprep.geometry.axes import Axes
from shardprep.tensors.tensor import Tensor

# By the suffix that each adds to the weight's name.
Members = Mapping[str, Tensor]
Matrix = TypeVar("Matrix", bound=Any)  # numpy's or torch's


class Encoding(ABC):
    """A value: equal encodings store alike."""

    name: ClassVar[str]

    @abstractmethod
    def decode(self, members: Members) -> Tensor:
        """The weight's values, as floats."""


class Writable(Encoding):
    """One that shards can hold."""

    @abstractmethod
    def encode(self, values: Tensor, dtype: str, name: str) -> Tensor:
        """`dtype` is the one to store if the weight stays in floating point."""

    @abstractmethod
    def member_axes(self, axes: Axes) -> dict[str, Axes]:
        """How each member follows the weight's cut."""

    @abstractmethod
    def values(self, members: Mapping[str, Matrix]) -> Matrix:
        """`decode`, for one rank's members in memory."""


class Encoded(Tensor):
    """Reads as its decoded values, and keeps its members for whoever would store them as is."""

    def __init__(self, encoding: Encoding, members: Members) -> None:
        self.encoding, self.members, self.decoded = encoding, members, encoding.decode(members)
        super().__init__(self.decoded.dtype, self.decoded.shape, self.decoded.extent)

    def blocks(self, first: int = 0) -> Iterator[Array]:
        return self.decoded.blocks(first)


def members_of(tensor: Tensor) -> Members:
    return tensor.members if isinstance(tensor, Encoded) else {"": tensor}


def unscaled(name: str) -> ShardprepError:
    return ShardprepError(
        f"{name} is quantized, and its scales are missing or do not fit it. "
        "Download the checkpoint again, or use the unquantized model."
    )
