"""Fills a rank's slots by reading its files directly, while the model is being built."""

from math import prod
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from shardprep.base.dtypes import FLOATS, WIDTH
from shardprep.families.blueprint import Blueprint
from shardprep.layouts.deepspeed import RECEIVER
from shardprep.loader.memory import spare_bytes
from shardprep.loader.stored_share import RankFiles, StoredShare
from shardprep.loader.transfer import TORCH_TYPES, Transfer

if TYPE_CHECKING:  # reading begins before the model's code is imported
    from shardprep.engines.deepspeed.receiver import Receiver


class Reader:
    def __init__(self, files: RankFiles, device: torch.device) -> None:
        self._plan, self._rank, self._device = files.manifest.plan, files.rank, device
        self._share, self._transfer = StoredShare(files), Transfer(device)
        self._early: dict[int, Tensor] = {}

    def start(self, blueprint: Blueprint, dtype: torch.dtype, free: int | None) -> None:
        """Begin on the tensors that need no cast and no stacking, and so need no model yet."""
        entries = self._plan.entries
        shapes = [entry.pieces(self._plan.tp).shapes[self._rank] for entry in entries]
        sizes = [
            prod(shape) * (dtype.itemsize if entry.dtype in FLOATS else WIDTH[entry.dtype])
            for entry, shape in zip(entries, shapes, strict=True)
        ]
        # The model may turn out to want some in float32, and then holds those twice for a while.
        spare = spare_bytes(sum(sizes), free, self._device)
        self._transfer.leave_a_core()
        if spare >= 0:
            self._transfer.reserve(sum(sizes))
        for index in self._share.places:
            weight = blueprint.weights.get(entries[index].name)
            stored = TORCH_TYPES[entries[index].dtype]
            is_cast = entries[index].dtype in FLOATS and stored != dtype
            if not is_cast and not (weight and weight.stack) and sizes[index] <= spare:
                spare -= sizes[index]
                self._early[index] = torch.empty(shapes[index], dtype=stored, device=self._device)
                self._transfer.submit(self._share.copies(index, self._early[index].view(-1)))

    def fill(self, receiver: "Receiver") -> None:
        """Begin on the rest. The receiver waits for them when it installs the weights."""
        for index in self._share.places:
            slot = receiver.slots[index]
            if index in self._early:
                slot.home.adopt(self._early.pop(index))
            else:
                self._transfer.submit(self._share.copies(index, slot.target()))
        self._share.places.clear()  # so that each part is unmapped as soon as it has been copied
        receiver.rely_on(self._share, self._transfer)

    def close(self) -> None:
        self._transfer.close()
        self._early.clear()
        self._share.places.clear()


class _Absent(nn.Module):
    """In no model. A policy for it keeps DeepSpeed from cutting anything a second time."""


INJECTION_POLICY = {_Absent: (RECEIVER,)}
