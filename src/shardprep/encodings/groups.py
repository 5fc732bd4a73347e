"""The index that gives each input its group. It is out of order after act-order quantization."""

from collections.abc import Iterator

import numpy as np

from shardprep.base.dtypes import Array
from shardprep.base.errors import ShardprepError
from shardprep.encodings.settings import Settings
from shardprep.storage.files import damaged
from shardprep.tensors.tensor import Tensor


def is_shuffled(settings: Settings, index: Tensor) -> bool:
    """The flag can be missing or wrong, so the first index that is met is read too."""
    declared = [
        group["weights"].get("actorder") in ("group", "dynamic") for group in settings.groups
    ]
    if any(declared) or settings.values.get("desc_act"):
        return True
    return len(index.shape) == 1 and bool((np.diff(index.whole()) < 0).any())


class CheckedGroups(Tensor):
    """Proves, as it is read, what was assumed of it."""

    __slots__ = ("_name", "_shuffled", "_size", "_source")

    def __init__(self, source: Tensor, name: str, group_size: int, shuffled: bool) -> None:
        super().__init__(source.dtype, source.shape, source.extent)
        self._source, self._name, self._size, self._shuffled = source, name, group_size, shuffled

    def blocks(self, first: int = 0) -> Iterator[Array]:
        for number, block in enumerate(self._source.blocks(first), first):
            in_order = np.arange(number * self.step, number * self.step + len(block)) // self._size
            if self._shuffled:
                if block.min() < 0 or block.max() >= -(-self.rows // self._size):
                    raise damaged(self._name, "it names a group that does not exist")
            elif (block[:, 0] != in_order).any() and (block != -1).any():  # -1 is for "unset"
                raise ShardprepError(
                    f"{self._name} is out of order, which the config does not announce. Set "
                    '"desc_act": true in its quantization_config, and add --force.'
                )
            yield block
