"""Finds what one rank will read, and proves with the others that it is there and is one model."""

import os
import shlex
import socket
from dataclasses import dataclass

from shardprep.base.errors import ShardprepError
from shardprep.base.messages import say
from shardprep.geometry.reads import Selection, selection_of
from shardprep.loader.loader import Position, needed_bytes
from shardprep.loader.source import CutModel, LoadOptions, StoredModel
from shardprep.parallel.ranks.world import World
from shardprep.shards.checks import MissingFile
from shardprep.shards.parts import Part, open_parts
from shardprep.storage.ranges import RangedFile

NEARLY_WHOLE = 0.97


@dataclass(frozen=True)
class RankSource:
    stored: StoredModel
    model: CutModel
    rank: Position  # in its replica
    turn: Position  # among the ranks that read the same files on one host
    selections: list[Selection]  # by entry
    parts: list[Part]  # those that it needs most of

    @property
    def is_as_stored(self) -> bool:
        """Whether its share is exactly its own files' tensors, which DeepSpeed can then read."""
        return self.stored.is_stored_for(self.rank.among) and not self.parts[0].is_compressed


def open_source(world: World, options: LoadOptions) -> RankSource:
    """Called by every rank."""
    # Rank 0 goes first, so that a branch which moves meanwhile still gives all one commit.
    commit = None
    with world.together():
        if world.rank == 0:
            commit = (location := options.open()).pinned
    commit = world.gather(commit)[0]
    with world.together():
        stored = StoredModel(options.open(commit) if world.rank else location, options)
        identity = stored.identity()
    _require_same(world, stored, identity)
    tp = _checked_tp(world, stored)
    rank, turn = Position(world.rank % tp, tp), _share_the_host(world, stored)
    with world.together():
        model = stored.cut(tp)
        selections = [
            selection_of(e.shape, e.cut, rank.number) for e in model.manifest.plan.entries
        ]
        parts = _open_parts(stored, model, selections, rank)
    if world.rank == 0:
        for name in stored.edited:
            label = stored.location.label
            say(f"Warning: {label}/{name} was changed after the split. Using it as it is.")
        for note in model.notes:
            say(note)
    return RankSource(stored, model, rank, turn, selections, parts)


def _require_same(world: World, stored: StoredModel, identity: str) -> None:
    name = (stored.manifest.history if stored.manifest else stored.location).origin.name
    everyone = world.gather((identity, name, stored.manifest is not None))
    for rank, (theirs, name, is_split) in enumerate(everyone):
        if theirs != everyone[0][0]:
            raise ShardprepError(
                f"The ranks have different {'splits' if is_split else 'models'}: rank {rank}'s "
                f"{name} differs from rank 0's {everyone[0][1]}, in its weights, settings or "
                "adapters. Copy the same folders to every node."
            )


def _checked_tp(world: World, stored: StoredModel) -> int:
    size, given = world.size, stored.options.tp
    tp = given or (stored.manifest.plan.tp if stored.manifest else size)
    if not stored.manifest or tp != stored.manifest.plan.tp:
        with world.together():
            if tp > (largest := stored.largest_tp()):
                fitting = max(one for one in range(1, largest + 1) if size % one == 0)
                raise ShardprepError(
                    f"tp={tp} is too many for this model, whose largest tp is {largest}. Load it "
                    f"with tp={fitting}, which makes {size // fitting} replica(s) of these ranks."
                )
    if size % tp == 0:
        return tp
    launch = (
        f"start {tp} ranks (or a multiple, for replicas) with `deepspeed --num_gpus {tp} "
        f"script.py` or `torchrun --nproc-per-node {tp} script.py`"
    )
    if given:
        raise ShardprepError(
            f"tp={tp} does not divide the world size, {size}. Load with tp={size}, or {launch}."
        )
    raise ShardprepError(
        f"These shards are for tp={tp}, but the world size is {size}. Load them with tp={size}, or "
        f"{launch}, or reshard with `shardprep split --model "
        f"{shlex.quote(os.fspath(stored.options.path))} --tp {size}`."
    )


def _share_the_host(world: World, stored: StoredModel) -> Position:
    """Every rank needs some of each file of a checkpoint, so one for each host fetches it."""
    if stored.manifest:
        return Position()
    location, cache = stored.location, stored.options.cache_dir
    everyone = world.gather((socket.gethostname(), location.label, cache))
    peers = [rank for rank, theirs in enumerate(everyone) if theirs == everyone[world.rank]]
    turn = Position(peers.index(world.rank), len(peers))
    # A rank that came later may have found a file in the cache, so they go by all the files.
    files = {f.name.removeprefix(f"{location.label}/"): f for f in stored.source.files}
    with world.together():
        mine = list(files.items())[turn.number :: turn.among]
        copies = {name: file.path or location.local_path(name) for name, file in mine}
    fetched = world.gather(copies)
    for name, path in (copy for peer in peers for copy in fetched[peer].items()):
        if isinstance(file := files.get(name), RangedFile) and path.is_file():
            file.path = path
    return turn


def _open_parts(
    stored: StoredModel, model: CutModel, selections: list[Selection], rank: Position
) -> list[Part]:
    if stored.manifest is None:
        return []
    own_tp, count = stored.manifest.plan.tp, len(stored.manifest.without_carried.plan.parts)
    try:
        if stored.is_stored_for(rank.among):
            own = [of_part[rank.number] for of_part in stored.parts[:count]]
            open_parts(stored.location, own, [])
            return own
        needs = needed_bytes(stored.parts[:count], model.tensors, selections, rank)
        whole = [part for part, size in needs.items() if size >= NEARLY_WHOLE * part.data_bytes]
        open_parts(stored.location, whole, [part for part in needs if part not in whole])
        return whole
    except MissingFile as error:
        if stored.changes_values:
            why = "Quantizing or adding an adapter reads every rank's files"
        elif own_tp != rank.among:
            why = f"At tp={rank.among}, a rank reads other folders than at the stored tp={own_tp}"
        else:
            raise
        command = stored.options.split_command(rank.among)
        raise ShardprepError(f"{error} {why}. Or load the result of `{command}`.") from None
