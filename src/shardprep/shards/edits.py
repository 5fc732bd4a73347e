"""Which changes to a folder's config leave its weights meaning what they meant."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from shardprep import families
from shardprep.base.errors import ShardprepError, some_of
from shardprep.families.blueprint import Blueprint
from shardprep.shards.manifest import Manifest

# These say what a weight's rows are, even in modules that no cut goes through.
_READING = re.compile(
    r"(^|_)heads?(_|$)|interleave|rotary_(dim|pct|factor)|mrope_section|^model_type$"
    r"|^quantization_config$"
)


def changed_keys(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    """With a dot between the levels of a nested one."""
    for key in sorted({*before, *after}):
        old, new = before.get(key), after.get(key)
        if (old or new) and all(isinstance(one, dict | None) for one in (old, new)):
            yield from (f"{key}.{inner}" for inner in changed_keys(old or {}, new or {}))
        elif old != new:
            yield key


def reads_alike(before: Mapping[str, Any], after: Mapping[str, Any]) -> bool:
    def reading(blueprint: Blueprint) -> object:
        return blueprint.weights, blueprint.roles, blueprint.attentions, blueprint.sizes

    parts = (part for key in changed_keys(before, after) for part in key.split("."))
    if any(map(_READING.search, parts)):
        return False
    return reading(families.describe(before)) == reading(families.describe(after))


def check_edits(manifest: Manifest, config: Mapping[str, Any], label: str) -> None:
    """Formats 1 and 2 have no record to compare with."""
    if manifest.config is None or not (keys := list(changed_keys(manifest.config, config))):
        return
    if not reads_alike(*map(manifest.layout.restore_config, (manifest.config, dict(config)))):
        raise ShardprepError(
            f"{label}/config.json was edited in {some_of(keys)}, which changes how its weights "
            'are read. Restore those values: shardprep.json has them, under "config".'
        )
