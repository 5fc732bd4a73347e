"""How much memory a rank can use."""

import os

import torch

from shardprep.base.sizes import parse_size
from shardprep.runtime.ranks.cgroups import free_on_host
from shardprep.runtime.ranks.launch import local_size

OVERRIDE = "SHARDPREP_FREE_MEMORY"


def free_memory(device: torch.device) -> int | None:
    if given := os.environ.get(OVERRIDE):
        return parse_size(given, OVERRIDE)
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        # A GPU that shares the host's memory counts the page cache as used.
        unified = torch.cuda.get_device_properties(device).is_integrated
        return cached + (free_on_host() if unified else torch.cuda.mem_get_info(device)[0])
    return free_on_host() if device.type == "cpu" else None


def spare_bytes(share: int, free: int | None, device: torch.device) -> int:
    """What this rank could use beyond its share. Negative if the share does not fit."""
    if free is None:
        return 0
    return free // (local_size() if device.type == "cpu" else 1) - share
