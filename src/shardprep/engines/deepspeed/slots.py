"""A slot for each tensor of a rank's share, the model tensor that it lands in, and room for all."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardprep.base.dtypes import FLOATS
from shardprep.base.errors import ShardprepError, some_of
from shardprep.base.launch import local_size
from shardprep.base.sizes import format_size
from shardprep.families.blueprint import Stack
from shardprep.geometry.axes import Axes
from shardprep.geometry.cuts import Shape
from shardprep.geometry.plan import rank_bytes
from shardprep.loader.memory import OVERRIDE, spare_bytes
from shardprep.loader.transfer import TORCH_TYPES
from shardprep.parallel.model.packing import Packing
from shardprep.parallel.model.surgery import mismatch
from shardprep.shards.manifest import Manifest


@dataclass(eq=False)
class Home:
    """One tensor of the rank's model. A tied weight has several owners, and a member none."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    owners: list[tuple[nn.Module, str]] = field(default_factory=list)
    zeroed: bool = False
    _tensor: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def tensor(self) -> Tensor:
        if self._tensor is None:
            self._tensor = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        return self._tensor

    def adopt(self, tensor: Tensor) -> None:
        """Take a tensor that was allocated before the model could say which dtype it wants."""
        self._tensor = tensor

    def hold_place(self) -> None:
        """Empty but not meta: DeepSpeed wipes a model whose first parameter is on that device."""
        self._assign(torch.empty(0, dtype=self.dtype, device=self.device))

    def take(self) -> Tensor:
        tensor, self._tensor = self.tensor().to(self.dtype), None
        return tensor

    def install(self) -> None:
        tensor = self.take()
        self._assign(tensor.zero_() if self.zeroed else tensor)

    def _assign(self, tensor: Tensor) -> None:
        parameter = nn.Parameter(tensor, requires_grad=False)
        for module, name in self.owners:
            if name in module._buffers:
                module._buffers[name] = tensor
            else:
                module._parameters[name] = parameter
            if name == "weight" and isinstance(module, nn.Linear):
                module.out_features, module.in_features = self.shape
            elif name == "weight" and isinstance(module, Conv1D):
                module.nx, module.nf = self.shape


@dataclass(eq=False)
class Slot:
    name: str
    dtype: torch.dtype  # as stored
    shape: Shape
    home: Home
    stack: Stack | None

    def target(self) -> Tensor:
        tensor = self.home.tensor()
        if self.stack:
            return tensor.view(self.stack.length, prod(self.shape))[self.stack.index_in_stack].view(
                self.shape
            )
        return tensor


def share_bytes(slots: list[Slot]) -> int:
    return sum(home.nbytes for home in {slot.home for slot in slots})


def make_slots(
    model: Any, packing: Packing, manifest: Manifest, rank: int, device: torch.device
) -> list[Slot]:
    """By entry. The files and the skeleton must agree on every tensor's name and whole shape."""
    blueprint, dtype_of = packing.blueprint, dtypes_of(model)
    expected = {blueprint.bare(name): (name, meta) for name, meta in model.state_dict().items()}
    homes: dict[str, Home] = {}
    slots = []

    def owner(key: str) -> tuple[nn.Module, str]:
        if key not in expected:
            raise mismatch(f"the model has no {key}")
        path, _, attribute = expected[key][0].rpartition(".")
        return model.get_submodule(path), attribute

    for entry in manifest.plan.entries:
        share, stored = entry.pieces(manifest.plan.tp).shapes[rank], TORCH_TYPES[entry.dtype]
        if entry.name in packing.loose:
            slots.append(Slot(entry.name, stored, share, Home(share, stored, device), None))
            continue
        weight = blueprint.weights.get(entry.name)
        stack = weight.stack if weight else None
        key = blueprint.bare(stack.name if stack else entry.name)
        if key not in homes:
            owners, (name, meta) = [owner(key)], expected[key]
            whole, local = entry.shape, share
            if stack:
                per_expert = stack.length // stack.experts
                whole, local = ((stack.experts, per_expert * s[0], *s[1:]) for s in (whole, local))
            if whole != meta.shape:
                raise mismatch(f"{entry.name} is {list(whole)}, not {list(meta.shape)}")
            dtype = dtype_of(name) if meta.dtype == model.config.dtype else meta.dtype
            dtype = dtype if entry.dtype in FLOATS else stored
            zeroed = bool(rank and weight and weight.added_once)
            homes[key] = Home(local, dtype, device, owners, zeroed)
        slots.append(Slot(entry.name, stored, share, homes[key], stack))
    for name, source in manifest.tied.items():
        if home := homes.get(blueprint.bare(source)):  # else it is encoded
            home.owners.append(owner(blueprint.bare(name)))
    if missing := sorted(expected.keys() - homes.keys() - set(map(blueprint.bare, manifest.tied))):
        raise mismatch(f"they lack {some_of(missing)}")
    return slots


def dtypes_of(model: Any) -> Callable[[str], torch.dtype]:
    """By name, the type of a float tensor: `from_pretrained` does not round all of them."""
    dtype = model.config.dtype
    names: list[str] = []
    if dtype == torch.float16:
        names += model._keep_in_fp32_modules or ()
    if dtype in (torch.float16, torch.bfloat16):
        names += model._keep_in_fp32_modules_strict or ()
    kept = re.compile("|".join(name.replace("*", ".*") for name in names) or "(?!)")
    return lambda name: torch.float32 if kept.search(name) else dtype


_IF_WRONG = f"If more than that is free, say how much, as in {OVERRIDE}=80GB."


def check_room(
    slots: list[Slot],
    packing: Packing,
    manifest: Manifest,
    free: int | None,
    device: torch.device,
) -> None:
    share = share_bytes(slots)
    if free is None or spare_bytes(share, free, device) >= 0:
        return
    if device.type == "cpu":
        ranks = local_size()
        raise ShardprepError(
            f"On the CPU this machine's {ranks} ranks need {format_size(share * ranks)}, and "
            f"{format_size(free)} of memory is free. Use GPUs, a machine with more memory, "
            f"or smaller shards (`shardprep plan` sizes --dtype and --quantize). {_IF_WRONG}"
        )
    raise ShardprepError(
        f"This rank's weights take {format_size(share)}, and {device} has "
        f"{format_size(free)} free. {_larger_tp(slots, packing, manifest, free)} {_IF_WRONG}"
    )


def _larger_tp(slots: list[Slot], packing: Packing, manifest: Manifest, free: int) -> str:
    codes = {dtype: code for code, dtype in TORCH_TYPES.items()}
    kinds: Counter[tuple[str, Axes]] = Counter()
    for slot, entry in zip(slots, manifest.plan.entries, strict=True):
        weight = packing.blueprint.weights.get(entry.name)
        axes = packing.member_axes.get(entry.name) or (weight.axes if weight else entry.shape)
        kinds[codes[slot.home.dtype], axes] += 1
    for tp in range(manifest.plan.tp + 1, packing.blueprint.largest_tp + 1):
        if max(rank_bytes(kinds, tp)) <= 0.9 * free:
            return f"tp={tp} would fit: start that many ranks, and load with tp={tp}."
    return "No tp would fit. Free the GPU's memory, or ask `shardprep plan` what else would."
