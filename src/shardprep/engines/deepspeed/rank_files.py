"""Finds one rank's files, and proves that they are the right ones before any is loaded."""

import json
import shlex
from functools import partial

from shardprep.base import limits
from shardprep.base.checksums import file_checksum
from shardprep.base.errors import ShardprepError
from shardprep.base.file_names import MANIFEST
from shardprep.base.json_files import parse_object
from shardprep.base.messages import say
from shardprep.checkpoints.checkpoint import read_config
from shardprep.layouts.deepspeed import DEEPSPEED_JSON
from shardprep.loader.stored_share import RankFiles
from shardprep.parallel.ranks.world import World
from shardprep.shards.checks import (
    check_part_identity,
    check_side_files,
    mending,
    record_of,
)
from shardprep.shards.edits import check_edits
from shardprep.shards.manifest import Manifest
from shardprep.shards.parsing import read_manifest
from shardprep.storage.addresses import StrPath
from shardprep.storage.files import damaged
from shardprep.storage.local.folder import Folder
from shardprep.storage.location import Location
from shardprep.storage.opening import open_location

_SETTINGS = ("config.json", "generation_config.json")


def find_rank_files(
    world: World,
    address: StrPath,
    revision: str | None,
    token: str | bool | None,
    cache_dir: StrPath | None,
    verify: bool,
) -> RankFiles:
    """Called by every rank."""
    # Rank 0 goes first, so that a branch which moves meanwhile still gives all one commit.
    commit = None
    with world.together():
        if world.rank == 0:
            source = open_location(address, (MANIFEST,), revision, token=token, cache=cache_dir)
            commit = source.pinned
    commit = world.gather(commit)[0]
    with world.together():
        if world.rank:
            source = open_location(
                address, (MANIFEST,), revision, token=token, cache=cache_dir, pinned=commit
            )
        manifest = mending(source, MANIFEST, partial(read_manifest, source)).without_carried
    values = file_checksum(ascii([manifest.plan.tp, manifest.checksums]).encode())
    _require_same(world, values, f"shards of {manifest.history.origin.name}")
    _check_launch(world, manifest, str(address))

    rank = world.rank % manifest.plan.tp
    with world.together():
        folder = Folder(source.fetch(manifest.side_files).absolute(), copy_of=source)
        folder.label = source.label
        if verify:
            check_side_files(folder, manifest)
        store = source.for_loading(manifest.layout.file_names(manifest.plan, rank))
        settings = _check_top_level(folder, store, manifest, warn=world.rank == 0)
        parts = manifest.part_files(rank)
        files = [
            mending(store, part.name, partial(check_part_identity, store, manifest, part))
            for part in parts
        ]
    _require_same(world, settings, " and ".join(_SETTINGS))
    return RankFiles(folder, store, manifest, rank, list(zip(parts, files, strict=True)), verify)


def _require_same(world: World, checksum: str, what: str) -> None:
    for rank, (theirs, label) in enumerate(everyone := world.gather((checksum, what))):
        if theirs != everyone[0][0]:
            raise ShardprepError(
                f"The ranks have different splits: rank {rank}'s {label} differ from rank 0's "
                f"{everyone[0][1]}. Copy the same shard folder to every node."
            )


def _check_launch(world: World, manifest: Manifest, address: str) -> None:
    manifest.layout.check_loadable(address)
    tp = manifest.plan.tp
    if world.size % tp:
        raise ShardprepError(
            f"These shards are for tp={tp}, but the world size is {world.size}. Start {tp} ranks "
            f"(or a multiple, for replicas) with `deepspeed --num_gpus {tp} script.py` or "
            f"`torchrun --nproc-per-node {tp} script.py`, or reshard with "
            f"`shardprep split --model {shlex.quote(address)} --tp {world.size}`."
        )


def _check_top_level(folder: Folder, store: Location, manifest: Manifest, warn: bool) -> str:
    """Returns a checksum of the settings, which only an unchecked load takes edited."""
    for name in manifest.side_files:
        if not store.has(name):
            raise ShardprepError(f"{store.label}/{name} is missing. Copy or download it again.")
    # DeepSpeed unpickles any file on this list that doesn't end in .safetensors.
    where = f"{store.label}/{DEEPSPEED_JSON}"
    listed = parse_object(folder.read(DEEPSPEED_JSON, limits.CONFIG_BYTES), where)
    if listed != json.loads(manifest.layout.extra_files(manifest.plan)[DEEPSPEED_JSON]):
        raise damaged(where, "it does not list this split's parts")
    check_edits(manifest, read_config(folder), store.label)
    records = {name: record_of(folder.local_path(name)) for name in _SETTINGS if folder.has(name)}
    for name, record in records.items():
        if warn and record != manifest.files.get(name):
            say(f"Warning: {store.label}/{name} was changed after the split. Using it as it is.")
    return ascii(records)
