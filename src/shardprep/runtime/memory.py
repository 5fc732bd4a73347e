"""Refuses a share that can't fit, before any of it is allocated."""

import os
from collections import Counter

import psutil
import torch

from shardprep.axes import Axes
from shardprep.errors import ShardprepError
from shardprep.families.blueprint import Blueprint
from shardprep.folder.manifest import Manifest
from shardprep.planner import rank_bytes
from shardprep.runtime.cgroups import cgroup_room
from shardprep.runtime.launch import local_size
from shardprep.runtime.slots import TORCH_TYPES, Slot, share_bytes
from shardprep.sizes import format_size, parse_size

_OVERRIDE = "SHARDPREP_FREE_MEMORY"
_IF_WRONG = f"If more than that is free, say how much, as in {_OVERRIDE}=80GB."


def free_memory(device: torch.device) -> int | None:
    if given := os.environ.get(_OVERRIDE):
        return parse_size(given, _OVERRIDE)
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        # A GPU that shares the host's memory counts the page cache as used.
        unified = torch.cuda.get_device_properties(device).is_integrated
        return cached + (_free_on_host() if unified else torch.cuda.mem_get_info(device)[0])
    return _free_on_host() if device.type == "cpu" else None


def _free_on_host() -> int:
    return min([int(psutil.virtual_memory().available), *cgroup_room()])


def spare_bytes(share: int, free: int | None, device: torch.device) -> int:
    """What this rank could use beyond its share. Negative if the share does not fit."""
    if free is None:
        return 0
    return free // (local_size() if device.type == "cpu" else 1) - share


def check_room(
    slots: list[Slot],
    blueprint: Blueprint,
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
            f"or smaller shards (--dtype bfloat16, --quantize int8). {_IF_WRONG}"
        )
    raise ShardprepError(
        f"This rank's weights take {format_size(share)}, and {device} has "
        f"{format_size(free)} free. {_larger_tp(slots, blueprint, manifest, free)} {_IF_WRONG}"
    )


def _larger_tp(slots: list[Slot], blueprint: Blueprint, manifest: Manifest, free: int) -> str:
    codes = {dtype: code for code, dtype in TORCH_TYPES.items()}
    kinds: Counter[tuple[str, Axes]] = Counter()
    for slot, entry in zip(slots, manifest.plan.entries, strict=True):
        weight = blueprint.weights.get(entry.name)
        kinds[codes[slot.destination.dtype], weight.axes if weight else entry.shape] += 1
    for tp in range(manifest.plan.tp + 1, blueprint.largest_tp + 1):
        if max(rank_bytes(kinds, tp)) <= 0.9 * free:
            return f"tp={tp} would fit: reshard with `shardprep split --model <shards> --tp {tp}`."
    return "No tp would fit. Free the GPU's memory, or split with --quantize int8."
