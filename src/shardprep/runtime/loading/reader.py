"""Fills a rank's slots by reading its files directly, while the model is being built."""

from math import prod
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from shardprep.base.dtypes import FLOATS, WIDTH, Array
from shardprep.families.blueprint import Blueprint
from shardprep.runtime.loading.rank_files import RankFiles
from shardprep.runtime.loading.torch_types import TORCH_TYPES
from shardprep.runtime.ranks.memory import spare_bytes
from shardprep.runtime.transfer.batches import Blocks, Read
from shardprep.runtime.transfer.part_reader import reader_of
from shardprep.runtime.transfer.transfer import Transfer
from shardprep.shards.checks import check_part_data, check_part_identity, piece_bounds

if TYPE_CHECKING:  # reading begins before the model's code is imported
    from shardprep.runtime.loading.receiver import Receiver


class Reader:
    def __init__(self, files: RankFiles, rank: int, device: torch.device, verify: bool) -> None:
        self._files, self._rank, self._device, self._verify = files, rank, device, verify
        self._plan = files.manifest.plan
        self._places: dict[int, tuple[Read, int]] = {}  # in the order of the files
        for part, file in files.parts:
            read = reader_of(file)
            self._places |= {index: (read, start) for index, start in part.offsets.items()}
        self._transfer = Transfer(device)
        self._early: dict[int, Tensor] = {}
        self._hashes: dict[int, Array] = {}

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
        for index in self._places:
            weight = blueprint.weights.get(entries[index].name)
            stored = TORCH_TYPES[entries[index].dtype]
            is_cast = entries[index].dtype in FLOATS and stored != dtype
            if not is_cast and not (weight and weight.stack) and sizes[index] <= spare:
                spare -= sizes[index]
                self._early[index] = torch.empty(shapes[index], dtype=stored, device=self._device)
                self._submit(index, self._early[index].view(-1))

    def fill(self, receiver: "Receiver") -> None:
        """Begin on the rest. The receiver waits for them when it installs the weights."""
        for index in self._places:
            slot = receiver.slots[index]
            if index in self._early:
                slot.home.adopt(self._early.pop(index))
            else:
                self._submit(index, slot.target())
        self._places.clear()  # so that each part is unmapped as soon as it has been copied
        receiver.rely_on(self._finish)

    def close(self) -> None:
        self._transfer.close()
        self._early.clear()
        self._places.clear()

    def _finish(self) -> None:
        self._transfer.finish()
        for part, file in self._files.parts:
            if self._verify:
                check_part_data(self._files.manifest, part, file, self._hashes)
            # It may have been replaced since it was first checked.
            check_part_identity(self._files.store, self._files.manifest, part)

    def _submit(self, index: int, target: Tensor) -> None:
        entry, blocks = self._plan.entries[index], None
        if self._verify:
            bounds = piece_bounds(self._plan, self._rank, index)
            self._hashes[index] = np.zeros(len(bounds) - 1, "<u8")
            blocks = Blocks(bounds, self._hashes[index])
        read, start = self._places[index]
        self._transfer.submit(entry.name, TORCH_TYPES[entry.dtype], target, read, start, blocks)
