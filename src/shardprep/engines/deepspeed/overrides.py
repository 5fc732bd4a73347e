"""`config={...}`: values that take the place of config.json's for one load."""

import json
from collections.abc import Mapping
from typing import Any

from shardprep import families
from shardprep.base.errors import ShardprepError, UsageError
from shardprep.families.configs.config import Config
from shardprep.shards.edits import reads_alike

_FIXED = ("model_type", "architectures", "quantization_config", "dtype", "torch_dtype")
_OLD_ROTARY = ("rope_scaling", "rope_theta")


def as_json(overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        values = json.loads(json.dumps({} if overrides is None else overrides, sort_keys=True))
    except (TypeError, ValueError):
        values = None
    if not isinstance(values, dict):
        raise UsageError(
            "config= takes a dict of values that config.json could hold, such as "
            '{"max_position_embeddings": 65536}.'
        )
    return values


def overridden(values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Nested objects are merged, so that new rotary settings keep the stored `rope_theta`."""
    if not overrides:
        return values
    _check_keys(families.configs_of(values)[0], overrides, "")
    changed = _merged(values, overrides)
    try:
        after = families.describe(changed)
        if reads_alike(values, changed) and families.describe(values).tied == after.tied:
            families.vet(after, changed)
            return changed
    except ShardprepError as error:
        raise UsageError(f"With the values of config=, {error}") from None
    raise UsageError(
        "config= can't change the model's weights, their shapes or how they are read, as "
        f"{json.dumps(overrides):.200} would. Leave those values out."
    )


def _merged(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(values)
    for key, value in overrides.items():
        nests = isinstance(value, dict) and isinstance(values.get(key), dict)
        merged[key] = _merged(values[key], value) if nests else value
    return merged


def _check_keys(config: Config, overrides: Mapping[str, Any], path: str) -> None:
    """transformers would ignore a key that it does not know, or that another spelling hides."""
    for key, value in overrides.items():
        if key in _FIXED:
            raise UsageError(f"config= can't change {path}{key}. To cast, give dtype=.")
        if spelling := _stored_spelling(config, key):
            raise UsageError(f"This config.json keeps {key} in {path}{spelling}. Override that.")
        is_rotary = key in _OLD_ROTARY and config.declares("rope_parameters")
        if not (key in config.given or config.declares(key) or is_rotary):
            nested = "text_config" in config.schema.parts
            cure = f'Try {{"text_config": {{"{key}": ...}}}}.' if nested else "Check its spelling."
            raise UsageError(f"config= names {path}{key}, which {config.model_type} lacks. {cure}")
        if key in config.schema.parts and isinstance(value, dict) and (part := config.part(key)):
            _check_keys(part, value, f"{path}{key}.")


def _stored_spelling(config: Config, key: str) -> str | None:
    if key in _OLD_ROTARY and config.given.get("rope_parameters"):
        return "rope_parameters"
    if key == "rope_parameters" and config.given.get("rope_scaling"):
        return "rope_scaling"
    name = config.schema.aliases.get(key, key)
    others = (one for one in config.given if config.schema.aliases.get(one, one) == name)
    return None if key in config.given else next(others, None)
