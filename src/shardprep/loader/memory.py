"""How much memory a rank can use, within the limits of its container, Slurm or systemd."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from shardprep.base.launch import local_size
from shardprep.base.sizes import parse_size

if TYPE_CHECKING:
    import torch

OVERRIDE = "SHARDPREP_FREE_MEMORY"
# By file system: the file with the limit, and the line of memory.stat that can't be reclaimed.
_NAMES = {"cgroup2": ("memory.max", "anon"), "cgroup": ("memory.limit_in_bytes", "total_rss")}


def free_on_host() -> int:
    return min([int(psutil.virtual_memory().available), *cgroup_room()])


def cgroup_room(process: Path = Path("/proc/self")) -> Iterator[int]:
    """The bytes left under each limit, from the process's own cgroup up to the root."""
    for kind, folder in _cgroups(process):
        limit_file, used_line = _NAMES[kind]
        with suppress(OSError, ValueError):  # no file, or "max"
            limit = int((folder / limit_file).read_text())
            usage = dict(line.split() for line in _lines(folder / "memory.stat"))
            yield max(0, limit - int(usage.get(used_line, 0)))


def _cgroups(process: Path) -> Iterator[tuple[str, Path]]:
    places = {}
    for line in _lines(process / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            places["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _lines(process / "mountinfo"):
        mount, _, source = line.partition(" - ")
        root, folder = mount.split()[3:5]
        if place := places.get(kind := source.split()[0]):
            # A container may be shown only its own part of the tree.
            below = place.relative_to(root) if place.is_relative_to(root) else Path()
            yield from ((kind, folder / level) for level in (below, *below.parents))


def _lines(path: Path) -> list[str]:
    return path.read_text(errors="surrogateescape").splitlines() if path.exists() else []


def free_memory(device: "torch.device") -> int | None:
    import torch  # the read-ahead uses this module before torch is imported

    if given := os.environ.get(OVERRIDE):
        return parse_size(given, OVERRIDE)
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        # A GPU that shares the host's memory counts the page cache as used.
        unified = torch.cuda.get_device_properties(device).is_integrated
        return cached + (free_on_host() if unified else torch.cuda.mem_get_info(device)[0])
    return free_on_host() if device.type == "cpu" else None


def spare_bytes(share: int, free: int | None, device: "torch.device") -> int:
    """What this rank could use beyond its share. Negative if the share does not fit."""
    if free is None:
        return 0
    return free // (local_size() if device.type == "cpu" else 1) - share
