"""Fills a rank's slots through the loader, beginning while the model is still being built."""

from collections.abc import Sequence
from itertools import chain
from math import prod
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from shardprep.base.dtypes import FLOATS, WIDTH, Array
from shardprep.engines.deepspeed.opening import RankSource
from shardprep.families.blueprint import Blueprint
from shardprep.layouts.deepspeed import RECEIVER
from shardprep.loader.loader import Loader, Wanted
from shardprep.loader.memory import spare_bytes
from shardprep.loader.transfer import TORCH_TYPES

if TYPE_CHECKING:  # reading begins before the model's code is imported
    from shardprep.engines.deepspeed.slots import Slot


class Reader:
    def __init__(self, source: RankSource, device: torch.device) -> None:
        self._source, self._plan, self._device = source, source.model.manifest.plan, device
        parts, verify = list(chain(*source.stored.parts)), source.stored.options.verify
        self.loader = Loader(device, parts, source.model.files, source.rank, source.turn, verify)
        self._early: dict[int, Tensor] = {}

    def start(self, blueprint: Blueprint, dtype: torch.dtype, free: int | None) -> None:
        """Begin on the tensors that need no cast and no stacking, and so need no model yet."""
        entries, rank = self._plan.entries, self._source.rank.number
        shapes = [entry.pieces(self._plan.tp).shapes[rank] for entry in entries]
        sizes = [
            prod(shape) * (dtype.itemsize if entry.dtype in FLOATS else WIDTH[entry.dtype])
            for entry, shape in zip(entries, shapes, strict=True)
        ]
        # The model may turn out to want some in float32, and then holds those twice for a while.
        spare = spare_bytes(sum(sizes), free, self._device)
        self.loader.transfer.leave_a_core()
        if spare >= 0:
            self.loader.transfer.reserve(sum(sizes))
        for index in self._in_stored_order():
            weight = blueprint.weights.get(entries[index].name)
            stored = TORCH_TYPES[entries[index].dtype]
            is_cast = entries[index].dtype in FLOATS and stored != dtype
            if not is_cast and not (weight and weight.stack) and sizes[index] <= spare:
                spare -= sizes[index]
                self._early[index] = torch.empty(shapes[index], dtype=stored, device=self._device)
                self.submit(index, self._early[index])

    def fill(self, slots: Sequence["Slot"]) -> None:
        """Begin on the rest. The receiver waits for them when it installs the weights."""
        for index in self._in_stored_order():
            if index in self._early:
                slots[index].home.adopt(self._early.pop(index))
            else:
                self.submit(index, slots[index].target())

    def submit(self, index: int, target: Tensor, arrived: Array | None = None) -> None:
        name, tensor = self._plan.entries[index].name, self._source.model.tensors[index]
        self.loader.submit(Wanted(name, tensor, self._source.selections[index], target), arrived)

    def close(self) -> None:
        self.loader.close()
        self._early.clear()

    def _in_stored_order(self) -> list[int]:
        """Within a part, that is by descending width."""

        def place(index: int) -> tuple[str, int]:
            tensor = self._source.model.tensors[index]
            extent = tensor.extent
            return (extent.file.name, extent.start) if extent else ("", -WIDTH[tensor.dtype])

        return sorted(range(len(self._plan.entries)), key=place)


class _Absent(nn.Module):
    """In no model. A policy for it keeps DeepSpeed from cutting anything a second time."""


INJECTION_POLICY = {_Absent: (RECEIVER,)}
