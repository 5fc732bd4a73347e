"""Whether the adapters that were given, and only those, belong to this model."""

from collections.abc import Sequence

from shardprep.base.errors import ShardprepError
from shardprep.base.messages import say
from shardprep.prepare.adapter import CONFIG, Adapter
from shardprep.shards.history import History, MergedAdapter
from shardprep.shards.old_formats import has_same_origin
from shardprep.storage.location import Location, Origin


def unused_adapters(location: Location) -> list[str]:
    """Notes. verl's merger, for one, leaves a LoRA run's result beside the untrained weights."""
    folders = (name.rpartition("/") for name in location.names())
    return [
        f"Note: the adapter in {folder}/ is not merged, so these may be the untrained weights. "
        f"To merge it, give split --adapter {location.label}/{folder}."
        for folder, _, name in folders
        if name == CONFIG and folder and not folder.startswith("checkpoint-")
    ]


def admit(adapters: Sequence[Adapter], history: History) -> tuple[MergedAdapter, ...]:
    """Their records for the manifest."""
    merged = history.adapters
    for adapter in adapters:
        label, origin = adapter.location.label, adapter.location.origin
        for other in merged:
            if other.checksum == adapter.checksum or has_same_origin(other, adapter.location):
                raise ShardprepError(
                    f"The adapter {label} is merged already, as {other.name}, and would count "
                    "twice. Leave out this --adapter."
                )
        if base := _other_base(adapter, history.origin):
            commit = f" at {history.origin.commit:.10}" if history.origin.commit else ""
            say(
                f"Note: {label} was trained on {base:.200}, and is merged into "
                f"{history.origin.name}{commit}. Check that those are the same model."
            )
        merged.append(MergedAdapter(origin.name, origin.commit, adapter.checksum))
    return tuple(merged[len(history.adapters) :])


def _other_base(adapter: Adapter, ours: Origin) -> str | None:
    base, revision = (adapter.config.get(key) for key in ("base_model_name_or_path", "revision"))
    if not (base and isinstance(base, str)):
        return None
    theirs = base.lower().replace("\\", "/").rstrip("/")
    if "/models--" in theirs:  # a snapshot in the Hub's cache
        theirs = theirs.partition("/models--")[2].partition("/")[0].replace("--", "/")
    # A folder is known by its last name alone.
    is_id = theirs.count("/") == 1 and not theirs.startswith(("/", ".", "~"))
    names = [theirs, ours.name.lower()]
    if len(set(names if is_id and ours.commit else (n.rpartition("/")[2] for n in names))) > 1:
        return ascii(base)[1:-1]
    is_commit = isinstance(revision, str) and len(revision) == 40 and revision.isalnum()
    is_other = is_commit and ours.commit not in (None, revision)
    return ascii(f"{base} at {revision:.10}")[1:-1] if is_other else None
