"""`shardprep verify`."""

import os
from collections.abc import Sequence

from shardprep.errors import ShardprepError, UsageError, explaining_os_errors, some_of
from shardprep.folder.layout import DEFAULT, part_names
from shardprep.folder.manifest import MANIFEST, Manifest, read_manifest
from shardprep.folder.verification import bad_files
from shardprep.prepare.kernel_layout import to_kernel_layout
from shardprep.prepare.model import open_adapter, open_model, prepare
from shardprep.source.repository import StrPath, open_repository
from shardprep.write.comparison import differing


@explaining_os_errors()
def verify(
    shards: StrPath,
    *,
    source: StrPath | None = None,
    adapter: StrPath | None = None,
    ranks: Sequence[int] | None = None,
    revision: str | None = None,
) -> None:
    """Check every file of a shard folder, and raise ShardprepError naming each bad one.

    With `source` (and the `adapter` that was merged, if any), also prove that the shards hold
    that model's values. `ranks` limits the check to the rank folders that this machine has.
    `revision` is that of shards on the Hub.
    """
    folder = open_repository(shards, (MANIFEST,), revision)
    manifest = read_manifest(folder)
    tp = manifest.plan.tp
    if adapter is not None and source is None:
        raise UsageError("--adapter is for a comparison with the source. Add --source MODEL.")
    if any(rank not in range(tp) for rank in ranks or ()):
        raise UsageError(f"These shards have ranks 0 to {tp - 1}. Give --rank one of those.")
    problems = bad_files(folder, manifest, sorted(set(ranks or range(tp))))
    if problems:
        absent = [r for r in range(tp) if not any(map(folder.has, part_names(manifest.plan, r)))]
        if absent and not ranks:
            problems.append("If this machine holds only some ranks, name each with --rank.")
        raise ShardprepError("\n  ".join([f"{folder.label} failed verification:", *problems]))
    if source is not None:
        _compare_with_source(manifest, source, adapter)


def _compare_with_source(manifest: Manifest, source: StrPath, adapter: StrPath | None) -> None:
    """Cut the source again, writing nothing, and compare checksums tensor by tensor."""
    if manifest.adapter and adapter is None:
        raise UsageError(
            f"These shards have the adapter {manifest.adapter.name} merged in. Add --adapter."
        )
    plan, origin = manifest.plan, manifest.origin
    pinned = source == origin.name and not os.path.exists(source)
    repository = open_model(source, origin.commit if pinned else None)
    dtype = manifest.dtype if manifest.cast else None
    model = prepare(repository, dtype, manifest.quantize, open_adapter(adapter))
    if plan.layout is not DEFAULT:
        model = to_kernel_layout(model, plan.tp)
    expected = {(item.name, item.dtype, item.shape) for item in model.items}
    different = sorted({name for name, _, _ in expected ^ {entry[:3] for entry in plan.entries}})
    if not different:
        tensors = {item.name: t for item, t in zip(model.items, model.tensors, strict=True)}
        different = differing(manifest, [tensors[entry.name] for entry in plan.entries])
    if different:
        raise ShardprepError(
            f"The shards are intact, but differ from {repository.label} in {some_of(different)}. "
            f"They were made from {origin.name}: compare with that, or split this model again."
        )
