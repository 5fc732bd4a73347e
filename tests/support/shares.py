"""The bytes of every rank's share, with no ranks: from the loader, and from a folder's files."""

from itertools import chain

import torch
import xxhash
from safetensors import deserialize

from shardprep.base.dtypes import parse_dtype
from shardprep.geometry.reads import selection_of
from shardprep.loader.loader import Loader, Position, Wanted
from shardprep.loader.source import LoadOptions, StoredModel
from shardprep.loader.transfer import TORCH_TYPES

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def shares_of(model, tp, dtype=None, config=None, **changes):
    options = LoadOptions(model, dtype=dtype and parse_dtype(dtype), base=config, **changes)
    stored, found = StoredModel(options.open(), options), {}
    cut, parts = stored.cut(tp), list(chain(*stored.parts))
    for rank in range(tp):
        loader, targets = Loader(DEVICE, parts, cut.files, Position(rank, tp), Position(), True), {}
        for entry, tensor in zip(cut.manifest.plan.entries, cut.tensors, strict=True):
            shape, selection = entry.pieces(tp).shapes[rank], selection_of(*entry[2:], rank)
            target = targets[entry] = torch.empty(
                shape, dtype=TORCH_TYPES[entry.dtype], device=DEVICE
            )
            loader.submit(Wanted(entry.name, tensor, selection, target))
        loader.finish()
        for entry, target in targets.items():
            data = target.cpu().reshape(-1).view(torch.uint8).numpy().tobytes()
            found[rank, entry.name] = entry.dtype, [*target.shape], xxhash.xxh3_64_digest(data)
    return found


def stored_shares(shards):
    """Read by the safetensors library."""
    return {
        (int(path.parent.name[5:]), name.removeprefix("shard.")): (
            tensor["dtype"],
            tensor["shape"],
            xxhash.xxh3_64_digest(bytes(tensor["data"])),
        )
        for path in shards.glob("rank-*/*")
        for name, tensor in deserialize(path.read_bytes())
        if not name.startswith(("shard.hashes.", "shard.digest."))
    }
