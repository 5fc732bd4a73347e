"""A slot for each tensor in a rank's files, and the model tensor that it lands in."""

import re
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardprep.base.dtypes import FLOATS
from shardprep.base.errors import some_of
from shardprep.families.blueprint import Blueprint, Stack
from shardprep.geometry.cuts import Shape
from shardprep.runtime.model.surgery import mismatch
from shardprep.shards.manifest import Manifest

TORCH_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I8": torch.int8,
}


@dataclass(eq=False)
class Home:
    """One tensor of the rank's model. A tied weight has several owners."""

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

    def install(self) -> None:
        tensor, self._tensor = self.tensor().to(self.dtype), None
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
        """Flat and contiguous."""
        tensor = self.home.tensor()
        if self.stack:
            return tensor.view(self.stack.length, -1)[self.stack.index_in_stack]
        return tensor.view(-1)


def share_bytes(slots: list[Slot]) -> int:
    return sum(home.nbytes for home in {slot.home for slot in slots})


def make_slots(
    model: Any, blueprint: Blueprint, manifest: Manifest, rank: int, device: torch.device
) -> list[Slot]:
    """By entry. The files and the skeleton must agree on every tensor's name and whole shape."""
    expected = {blueprint.bare(name): (name, meta) for name, meta in model.state_dict().items()}
    float32 = _kept_in_float32(model)
    homes: dict[str, Home] = {}
    slots = []

    def owner(key: str) -> tuple[nn.Module, str]:
        if key not in expected:
            raise mismatch(f"the model has no {key}")
        path, _, attribute = expected[key][0].rpartition(".")
        return model.get_submodule(path), attribute

    for entry in manifest.plan.entries:
        weight = blueprint.weights.get(entry.name)
        stack = weight.stack if weight else None
        key = blueprint.bare(stack.name if stack else entry.name)
        share = entry.pieces(manifest.plan.tp).shapes[rank]
        if key not in homes:
            owners, (name, meta) = [owner(key)], expected[key]
            whole, local = entry.shape, share
            if stack:
                per_expert = stack.length // stack.experts
                whole, local = ((stack.experts, per_expert * s[0], *s[1:]) for s in (whole, local))
            if whole != meta.shape:
                raise mismatch(f"{entry.name} is {list(whole)}, not {list(meta.shape)}")
            dtype = torch.float32 if float32 and re.search(float32, name) else meta.dtype
            dtype = dtype if entry.dtype in FLOATS else TORCH_TYPES[entry.dtype]
            zeroed = bool(rank and weight and weight.added_once)
            homes[key] = Home(local, dtype, device, owners, zeroed)
        slots.append(Slot(entry.name, TORCH_TYPES[entry.dtype], share, homes[key], stack))
    for name, source in manifest.tied.items():
        homes[blueprint.bare(source)].owners.append(owner(blueprint.bare(name)))
    if missing := sorted(expected.keys() - homes.keys() - set(map(blueprint.bare, manifest.tied))):
        raise mismatch(f"they lack {some_of(missing)}")
    return slots


def _kept_in_float32(model: Any) -> str:
    """A pattern for the names that `from_pretrained` would not round."""
    dtype = model.config.dtype
    names: list[str] = []
    if dtype == torch.float16:
        names += model._keep_in_fp32_modules or ()
    if dtype in (torch.float16, torch.bfloat16):
        names += model._keep_in_fp32_modules_strict or ()
    return "|".join(name.replace("*", ".*") for name in names)
