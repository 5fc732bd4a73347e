"""`shardprep verify`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from shardprep.base.dtypes import NAMES
from shardprep.base.errors import ShardprepError, UsageError, explaining_os_errors, some_of
from shardprep.base.file_names import MANIFEST
from shardprep.base.messages import say
from shardprep.prepare.adapter import Adapter, open_adapters
from shardprep.prepare.model import Prepared
from shardprep.prepare.reading import open_model, read_source
from shardprep.shards.history import Step
from shardprep.shards.manifest import Manifest
from shardprep.shards.old_formats import may_have_coded_experts, possible_steps
from shardprep.shards.parsing import read_manifest
from shardprep.shards.verification import bad_files, chosen_ranks
from shardprep.storage.addresses import StrPath, recorded_commit
from shardprep.storage.crc import check_rest
from shardprep.storage.opening import open_location
from shardprep.write.cutting import differing


@explaining_os_errors()
def verify(
    shards: StrPath,
    *,
    source: StrPath | None = None,
    adapter: StrPath | Sequence[StrPath] | None = None,
    ranks: Sequence[int] | None = None,
    revision: str | None = None,
    config: StrPath | None = None,
) -> None:
    """Check every file of a shard folder, and raise ShardprepError naming each bad one.

    With `source` (and the `adapter` or adapters that were merged), also prove that the shards hold
    that model's values. `ranks` limits the check to the rank folders that this machine has.
    `revision` is that of shards on the Hub.
    """
    folder = open_location(shards, (MANIFEST,), revision)
    manifest = read_manifest(folder)
    tp = manifest.plan.tp
    if (adapter or config) and source is None:
        flag = "--adapter" if adapter else "--config"
        raise UsageError(f"{flag} is for a comparison with the source. Add --source MODEL.")
    problems = bad_files(folder, manifest, chosen_ranks(manifest, ranks))
    if problems:
        absent = [
            r
            for r in range(tp)
            if not any(map(folder.has, manifest.layout.file_names(manifest.plan, r)))
        ]
        if absent and not ranks:
            problems.append("If this machine holds only some ranks, name each with --rank.")
        raise ShardprepError("\n  ".join([f"{folder.label} failed verification:", *problems]))
    if source is not None:
        _compare_with_source(manifest, source, adapter, config)


def _compare_with_source(
    manifest: Manifest,
    source: StrPath,
    adapter: StrPath | Sequence[StrPath] | None,
    config: StrPath | None,
) -> None:
    adapters, merged = open_adapters(adapter, manifest.history.adapters), manifest.history.adapters
    if len(adapters) != len(merged):
        names = ", then ".join(origin.name for origin in merged) or "no adapter"
        cure = "Add --adapter for each, in that order" if merged else "Leave out --adapter"
        raise UsageError(f"These shards have {names} merged in. {cure}.")
    location = open_model(source, recorded_commit(source, [manifest.history.origin]), config=config)
    found = read_source(location, bool(adapters), keep=not manifest.history.steps)
    model = found.model
    if manifest.history.carried_lost and model.carried:
        say(f"These shards lack {model.carried_label}, so only the rest is compared.")
        model = replace(model, carried=None)
    if model.dtype != manifest.dtype and not any(step.dtype for step in manifest.history.steps):
        say(
            f"Warning: these shards run in {NAMES[manifest.dtype]}, and from_pretrained runs "
            f"{location.label} in {NAMES[model.dtype]}. To match it, split it again."
        )
        model = model.running_in(manifest.dtype)
    for steps in possible_steps(manifest):
        replayed = _replay(model, steps, adapters, may_have_coded_experts(manifest))
        if not (different := _differing(manifest, replayed)):
            return check_rest(found.files)
    raise ShardprepError(
        f"The shards are intact, but differ from {location.label} in {some_of(different)}. They "
        f"were made from {manifest.history.origin.name}: compare with that, or split this model "
        "again."
    )


def _replay(
    model: Prepared, steps: Sequence[Step], adapters: list[Adapter], experts: bool
) -> Prepared:
    left = iter(adapters)
    for step in steps:
        model = model.changed(
            step.dtype, step.quantize, list(islice(left, len(step.adapters))), experts
        )
    return model


def _differing(manifest: Manifest, model: Prepared) -> list[str]:
    plan = manifest.plan
    arranged = manifest.layout.arrange(model.contents(), plan.tp).tensors
    tensors = {(item.name, item.dtype, item.shape): tensor for item, tensor in arranged.items()}
    if unlike := {name for name, _, _ in tensors.keys() ^ {entry[:3] for entry in plan.entries}}:
        return sorted(unlike)
    return differing(manifest, [tensors[entry[:3]] for entry in plan.entries])
