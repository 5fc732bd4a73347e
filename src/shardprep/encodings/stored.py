"""What the reader of each format is given, and how it builds its answer."""

from collections.abc import Sequence
from typing import NamedTuple

from shardprep.encodings.encoding import Along, Member, MemberRole, Target
from shardprep.encodings.schemes import Scheme
from shardprep.encodings.settings import Settings
from shardprep.geometry.cuts import Shape


class Found(NamedTuple):
    """The tensors that stand for one weight, by suffix: their types and shapes."""

    target: Target
    tensors: tuple[tuple[str, str, Shape], ...]
    settings: Settings
    scheme: Scheme  # what they must bear out
    shuffled: bool  # whether its inputs are assigned to groups out of order

    def first(self, *suffixes: str) -> str | None:
        present = [suffix for suffix, _, _ in self.tensors]
        return next((suffix for suffix in suffixes if suffix in present), None)

    def dtype(self, suffix: str) -> str:
        return self._entry(suffix)[1]

    def shape(self, suffix: str) -> Shape:
        return self._entry(suffix)[2]

    def member(
        self, role: MemberRole, suffix: str, *axes: Along | int, types: Sequence[str]
    ) -> Member:
        _, dtype, shape = self._entry(suffix)
        member = Member(role, suffix, dtype, axes)
        if dtype not in types:
            raise Misfit(suffix, f"is stored as {dtype}, where {' or '.join(types)} is expected")
        if shape != (expected := member.follow(self.target.shape)):
            raise Misfit(suffix, f"has shape {list(shape)}, where {list(expected)} would fit")
        return member

    def expect(self, name: str, codes: str) -> None:
        """The kind of weight that the tensors are, as their names and types tell."""
        if name != self.scheme.name:
            raise OtherKind(codes, f"holds {name} codes")

    def scale_groups(self, copied: bool = False) -> Along | int:
        """The scales' axis along the inputs."""
        size = self.scheme.tile[1]
        return self.target.inputs(size, copied) if size else 1

    def groups(self, suffix: str) -> list[Member]:
        """The index of each input's group, if that is stored. In order, it says nothing new."""
        if not self.first(suffix):
            if self.scheme.act_order and self.scale_groups() != 1:
                raise Misfit(suffix, "is missing")
            return []
        role: MemberRole = "groups" if self.shuffled else "spare"
        return [self.member(role, suffix, Along(self.target.input_axis), types=("I32", "I64"))]

    def _entry(self, suffix: str) -> tuple[str, str, Shape]:
        for entry in self.tensors:
            if entry[0] == suffix:
                return entry
        raise Misfit(suffix, "is missing")


class Misfit(Exception):
    """Its arguments are a member's suffix and what is wrong with it."""


class OtherKind(Misfit):
    """The tensors are not even of the scheme's kind."""
