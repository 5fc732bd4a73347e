"""Rewrites finished parts as `.pt` files, for a torch too old to load safetensors."""

from pathlib import Path

from shardprep.shards.checks import record_of
from shardprep.shards.manifest import FileRecord
from shardprep.storage.local.durable import sync


def save_as_pt(source: Path, target: Path) -> FileRecord:
    """The source is mapped, not read, so at most this one part is resident."""
    import torch
    from safetensors.torch import load_file

    tensors = {name: t for name, t in load_file(source).items() if not name.startswith("digest.")}
    with target.open("wb") as file:
        torch.save(tensors, file)
    sync(target)
    return record_of(target)
