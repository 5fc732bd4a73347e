"""Refuses a share that can't fit, before any of it is allocated."""

from collections import Counter

import torch

from shardprep.base.errors import ShardprepError
from shardprep.base.sizes import format_size
from shardprep.geometry.axes import Axes
from shardprep.geometry.plan import rank_bytes
from shardprep.runtime.loading.slots import Slot, share_bytes
from shardprep.runtime.loading.torch_types import TORCH_TYPES
from shardprep.runtime.model.packing import Packing
from shardprep.runtime.ranks.launch import local_size
from shardprep.runtime.ranks.memory import OVERRIDE, spare_bytes
from shardprep.shards.manifest import Manifest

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
            return f"tp={tp} would fit: reshard with `shardprep split --model <shards> --tp {tp}`."
    return "No tp would fit. Free the GPU's memory, or ask `shardprep plan` what else would."
