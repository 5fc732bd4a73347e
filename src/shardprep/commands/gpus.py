"""The GPUs to plan for: those that the options name, or else this machine's."""

import os
import re
import shutil
import subprocess
from typing import NamedTuple

from shardprep.base.errors import UsageError
from shardprep.base.messages import say
from shardprep.base.sizes import parse_size


class _ListedGpu(NamedTuple):
    number: str
    uuid: str
    memory: int | None  # bytes


class _Unreadable(Exception):
    """A vendor's tool is installed, but did not answer."""


def hardware(gpus: int | None, memory: int | str | None) -> tuple[int | None, int | None]:
    if gpus is not None and gpus < 1:
        raise UsageError("--gpus must be at least 1.")
    gpu_bytes = None if memory is None else parse_size(memory, "--gpu-memory")
    if gpus and gpu_bytes:
        return gpus, gpu_bytes
    local, why_not = _local_gpus()
    sizes = [gpu.memory or 0 for gpu in local]
    if local and (size := gpu_bytes or min(sizes)):
        if len(local) > 1 and local[0].uuid.startswith("MIG-"):
            say("NCCL can't join MIG instances, so each of these can only serve shards of tp=1.")
        return gpus or len(local), size
    if local:
        why_not = "nvidia-smi does not give the GPUs' memory, as when they share the host's"
    cure = "give --gpu-memory" if local else "give both --gpus and --gpu-memory"
    if gpus or gpu_bytes:
        raise UsageError(f"{why_not or 'No local GPU was found'}, so {cure}.")
    if why_not:
        say(f"{why_not}, so {cure}.")
    return None, None


def _local_gpus() -> tuple[list[_ListedGpu], str]:
    """Those that a rank would see, or the reason why there are none, if it is worth telling."""
    why_not = ""
    for tool, list_gpus, filters in (
        ("nvidia-smi", _nvidia_gpus, ["CUDA_VISIBLE_DEVICES"]),
        ("rocm-smi", _amd_gpus, ["ROCR_VISIBLE_DEVICES", _hip_filter()]),
    ):
        if not shutil.which(tool):
            continue
        try:
            gpus = list_gpus()
        except _Unreadable as error:
            why_not = f"No local GPU was found ({tool}: {error})"
            continue
        for variable in filters:
            if gpus and not (gpus := _visible(gpus, os.environ.get(variable))):
                why_not = f"{variable} names none of the GPUs that {tool} lists"
        if gpus:
            return gpus, ""
    if not why_not and os.path.exists("/dev/kfd"):
        why_not = "This machine has AMD GPUs, but no rocm-smi to ask about them"
    return [], why_not


def _hip_filter() -> str:
    return "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"


def _visible(gpus: list[_ListedGpu], chosen: str | None) -> list[_ListedGpu]:
    """By index or by the start of a UUID, and numbered afresh."""
    if chosen is None:
        return gpus
    names = [name.strip() for name in chosen.split(",") if name.strip()]
    kept = [
        gpu for name in names for gpu in gpus if gpu.number == name or gpu.uuid.startswith(name)
    ]
    return [gpu._replace(number=str(index)) for index, gpu in enumerate(dict.fromkeys(kept))]


def _nvidia_gpus() -> list[_ListedGpu]:
    query = ["--query-gpu=index,uuid,memory.total", "--format=csv,noheader,nounits"]
    cards = {
        index: _ListedGpu(index, uuid, int(mebibytes) * 2**20 if mebibytes.isdecimal() else None)
        for index, uuid, mebibytes in _ask(["nvidia-smi", *query], r"^(\d+), (\S+), (.+)$")
    }
    # A card in MIG mode is used through its instances, whose profile names give their memory.
    instances, index = [], ""
    listed = r"^GPU (\d+):|^ +MIG \S*?\.(\d+)gb.*\(UUID: (\S+)\)"
    for card, gigabytes, uuid in _ask(["nvidia-smi", "-L"], listed, may_be_empty=True):
        index = card or index
        if uuid:
            cards.pop(index, None)
            instances.append(_ListedGpu(index, uuid, int(gigabytes) * 10**9))
    return [*instances, *cards.values()]


def _amd_gpus() -> list[_ListedGpu]:
    command = ["rocm-smi", "--showmeminfo", "vram", "--json"]
    cards = _ask(command, r'"card(\d+)":[^}]*?"VRAM Total Memory \(B\)": *"(\d+)"')
    return [_ListedGpu(index, "", int(size)) for index, size in cards]


def _ask(command: list[str], pattern: str, may_be_empty: bool = False) -> list[tuple[str, ...]]:
    try:
        answer = subprocess.run(command, capture_output=True, errors="replace", timeout=20)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _Unreadable(error) from error
    rows = re.findall(pattern, answer.stdout, re.MULTILINE)
    if not rows and not may_be_empty:
        words = (answer.stdout + answer.stderr).strip().partition("\n")[0][:200]
        raise _Unreadable(words or "no answer")
    return rows
