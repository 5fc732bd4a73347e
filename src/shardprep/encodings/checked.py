"""Members that prove, as they are read, what headers can't tell: that their values make sense."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from shardprep.base.dtypes import FLOATS, Array
from shardprep.base.errors import ShardprepError
from shardprep.encodings.encoding import Along, Encoding, Member
from shardprep.storage.files import damaged
from shardprep.tensors.floats import all_finite
from shardprep.tensors.tensor import Tensor


def checked(
    stem: str, encoding: Encoding, members: Sequence[Tensor], symmetric: bool | None
) -> tuple[Tensor, ...]:
    def one(member: Member, tensor: Tensor) -> Tensor:
        name = stem + member.suffix
        if member.role in ("scales", "factor"):
            divides = encoding.divides if member.role == "factor" else encoding.inverse_scales
            return CheckedScales(tensor, name, divides)
        if member.role in ("groups", "spare") and isinstance(inputs := member.axes[0], Along):
            size = encoding.members[1].per(inputs.axis) or encoding.shape[inputs.axis]
            return _CheckedGroups(tensor, name, size, member.role == "groups")
        if member.role == "zeros" and symmetric and not _is_padded(encoding, member):
            return _CheckedZeros(tensor, name, _middle(encoding) if member.dtype == "I32" else 0)
        return tensor

    return tuple(map(one, encoding.members, members))


def _is_padded(encoding: Encoding, zeros: Member) -> bool:
    """Whether its last word has lanes that stand for no output."""
    alongs = (a for a in zeros.axes if isinstance(a, Along))
    packed = (a for a in alongs if a.per != encoding.members[1].per(a.axis))
    return any(encoding.shape[along.axis] % along.per for along in packed)


def _middle(encoding: Encoding) -> int:
    """Each byte of packed zero points that lie in the middle of the codes' range."""
    stored = (1 << encoding.bits - 1) - bool(encoding.low_zeros)
    return stored * 0x11 if encoding.bits == 4 else stored


class _Checked(Tensor):
    __slots__ = ("_name", "_source")

    def __init__(self, source: Tensor, name: str) -> None:
        super().__init__(source.dtype, source.shape, source.extent)
        self._source, self._name = source, name

    @abstractmethod
    def _check(self, block: Array, row: int) -> None: ...

    def blocks(self, first: int = 0) -> Iterator[Array]:
        for number, block in enumerate(self._source.blocks(first), first):
            self._check(block, number * self.step)
            yield block


class CheckedScales(_Checked):
    __slots__ = ("_divides",)

    def __init__(self, source: Tensor, name: str, divides: bool = False) -> None:
        super().__init__(source, name)
        self._divides = divides

    def _check(self, block: Array, row: int) -> None:
        if self.dtype in ("U8", "F8_E8M0"):  # exponents, whose largest stands for NaN
            is_finite = block.view(np.uint8).max() < 0xFF
        elif self.dtype == "F8_E4M3":
            is_finite = (block.view(np.uint8) & 0x7F).max() < 0x7F
        else:
            is_finite = all_finite(block) if self.dtype in FLOATS else np.isfinite(block).all()
        if not is_finite or (self._divides and (block == 0).any()):
            what = "a zero to divide by" if is_finite else "a NaN or an infinity"
            raise ShardprepError(
                f"{self._name} holds {what}, so the model would answer with NaN. Download the "
                "checkpoint again. If it is the same, its quantization failed: use another."
            )


class _CheckedZeros(_Checked):
    """Some engines read the zero points of symmetric weights, and others assume them."""

    __slots__ = ("_byte",)

    def __init__(self, source: Tensor, name: str, byte: int) -> None:
        super().__init__(source, name)
        self._byte = byte

    def _check(self, block: Array, row: int) -> None:
        if (block.view(np.uint8) != self._byte).any():
            raise ShardprepError(
                f"{self._name} holds zero points off the middle, and the quantization config "
                "declares symmetric weights. Correct its sym, zero_point or symmetric (or, if "
                "GPTQ's are all off by one, its checkpoint_format), and add --force."
            )


class _CheckedGroups(_Checked):
    """The index that gives each input its group. It is out of order after act-order."""

    __slots__ = ("_shuffled", "_size")

    def __init__(self, source: Tensor, name: str, group_size: int, shuffled: bool) -> None:
        super().__init__(source, name)
        self._size, self._shuffled = group_size, shuffled

    def _check(self, block: Array, row: int) -> None:
        in_order = np.arange(row, row + len(block)) // self._size
        if self._shuffled:
            if block.min() < 0 or block.max() >= -(-self.rows // self._size):
                raise damaged(self._name, "it names a group that does not exist")
        elif (block[:, 0] != in_order).any() and (block != -1).any():  # -1 is for "unset"
            raise out_of_order(self._name)


def is_shuffled(index: Tensor) -> bool:
    return len(index.shape) == 1 and bool((np.diff(index.whole()) < 0).any())


def out_of_order(name: str) -> ShardprepError:
    setting = '"actorder": "group"' if name.endswith("weight_g_idx") else '"desc_act": true'
    return ShardprepError(
        f"{name} is out of order, which the config does not announce. Set {setting} in its "
        "quantization config, and add --force."
    )
