"""The rotary settings that transformers can build tables from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardprep.families.configs.config import Config

_PLAIN = ("default", "axial")
_NEEDED = {
    **dict.fromkeys((*_PLAIN, "proportional"), ()),
    **dict.fromkeys(("linear", "dynamic", "yarn"), ("factor",)),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("short_factor", "long_factor"),
}


@dataclass(frozen=True)
class Rotary:
    """Where a family differs from Llama."""

    share: float | None = None  # of each head, by default; None if it always rotates all of it
    share_key: str = "partial_rotary_factor"
    types: Mapping[str, str] = field(default_factory=dict)  # if only some do: each as what
    also: Mapping[str, str] = field(default_factory=dict)  # more of them, beside the usual ones
    if_scaled: tuple[str, ...] = ()  # settings that every type but the default needs
    by_layer_kind: bool = False  # it takes only one set of settings for each kind of layer


def rotary_settings(config: Config) -> tuple[str, list[dict[str, Any]]]:
    """The key that holds them, and one set for each kind of layer."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    settings = config.get(key) or {}
    if not isinstance(settings, dict):
        raise config.wrong(key, "an object")
    return key, [value for value in settings.values() if isinstance(value, dict)] or [settings]


def is_scaled(config: Config) -> bool:
    return any(_type(settings) not in _PLAIN for settings in rotary_settings(config)[1])


def _type(settings: dict[str, Any]) -> str:
    return str(settings.get("rope_type", settings.get("type", "default")))


def check_rotary(config: Config, rotary: Rotary) -> None:
    rotates = config.declares("rope_parameters") or config.declares("rope_scaling")
    scalable = rotates and config.declares("max_position_embeddings")
    unread = (*_PLAIN, "linear", "dynamic")  # a model with no rotary tables accepts these
    kinds = _NEEDED if scalable else _PLAIN if rotates else unread
    types = rotary.types or {**{kind: kind for kind in kinds}, **rotary.also}
    key, each = rotary_settings(config)
    if rotary.by_layer_kind and config.get(key) is not None:
        kinds_of_layer = config.items("layer_types") or ["full_attention"]
        if lacking := [kind for kind in kinds_of_layer if str(kind) not in config.get(key)]:
            raise config.wrong(key, f"given its settings for {lacking[0]!s:.60}")
    for settings in each:
        if (kind := types.get(_type(settings))) is None:
            raise config.wrong(key, f"of one of the types {', '.join(types)}")
        needed = (*_NEEDED[kind], *(() if kind in _PLAIN else rotary.if_scaled))
        if missing := [name for name in needed if name not in settings]:
            raise config.wrong(key, f"given its {missing[0]}")
        if rotates and not config.get("alibi"):
            _check_width(config, rotary, key, {**settings, "rope_type": kind})


def rotated_share(config: Config) -> object:
    """Of each head, in the last kind of layer. None if the config does not say."""
    key = "partial_rotary_factor"
    return rotary_settings(config)[1][-1].get(key) or config.get(key)


def _check_width(config: Config, rotary: Rotary, key: str, settings: dict[str, Any]) -> None:
    size_key = "qk_rope_head_dim" if config.declares("qk_rope_head_dim") else "head_dim"
    by_heads = config.size("hidden_size") // config.size("num_attention_heads")
    size = config.size(size_key, otherwise=by_heads)
    share = settings.get("partial_rotary_factor") or config.get(rotary.share_key) or rotary.share
    if not isinstance(share, int | float | None) or not 0 < (share or 1) <= 1:
        raise config.wrong(key, "given a partial_rotary_factor from 0 to 1")
    if rotary.share is None:
        if share not in (None, 1) and settings["rope_type"] not in (*_PLAIN, "proportional"):
            raise config.wrong(key, "used with no partial_rotary_factor")
        share = 1
    width = int(size * (share or 1))
    if width == size and size % 2:
        raise config.wrong(size_key if config.get(size_key) else "hidden_size", "even in each head")
    for name in _NEEDED["longrope"] if settings["rope_type"] == "longrope" else ():
        if not isinstance(settings[name], list) or len(settings[name]) != (width + 1) // 2:
            raise config.wrong(key, f"given {(width + 1) // 2} numbers in its {name}")
