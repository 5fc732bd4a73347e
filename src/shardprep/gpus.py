"""The GPUs to plan for: those that the options name, or else this machine's."""

import os
import re
import subprocess

from shardprep.errors import UsageError
from shardprep.sizes import parse_size


def hardware(gpus: int | None, memory: int | str | None) -> tuple[int | None, int | None]:
    if gpus is not None and gpus < 1:
        raise UsageError("--gpus must be at least 1.")
    local = _local_gpus() if gpus is None or memory is None else []
    gpu_bytes = min(local, default=None) if memory is None else parse_size(memory, "--gpu-memory")
    gpus = gpus or len(local) or None
    if (gpus is None) != (gpu_bytes is None):
        raise UsageError("No local GPU was found, so give both --gpus and --gpu-memory.")
    return gpus, gpu_bytes


def _local_gpus() -> list[int]:
    """Each visible GPU's memory in bytes."""
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.total", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    chosen = [name.strip() for name in (visible or "").split(",") if name.strip()]
    return [
        int(mebibytes) * 2**20
        for index, uuid, mebibytes in re.findall(r"^(\d+), (\S+), (\d+)$", listing, re.MULTILINE)
        if visible is None or any(name == index or uuid.startswith(name) for name in chosen)
    ]
