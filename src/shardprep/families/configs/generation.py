"""Generation settings with which `from_pretrained` fails."""

from collections.abc import Mapping
from typing import Any

from shardprep.base.errors import ShardprepError
from shardprep.families.configs.config import RESTORE
from shardprep.families.configs.schema import known

GENERATION_FILE = "generation_config.json"


def check_generation(config: Mapping[str, Any], own: Mapping[str, Any] | None) -> None:
    """`own` is the content of generation_config.json."""
    if own is not None:
        _check(own, GENERATION_FILE)
        config = {key: config.get(key) for key in ("max_new_tokens", "cache_implementation")}
    _check(config, "config.json")


def _check(settings: Mapping[str, Any], file: str) -> None:
    def require(key: str, holds: bool, expected: str) -> None:
        if settings.get(key) is not None and not holds:
            raise ShardprepError(
                f"{file} gives {key} as {settings[key]!r:.60}, and it must be {expected}. {RESTORE}"
            )

    for key in ("max_new_tokens", "num_beams", "num_return_sequences"):
        require(key, isinstance(settings.get(key), int | float), "a number")
    require("max_new_tokens", (settings.get("max_new_tokens") or 0) > 0, "at least 1")
    beams, sequences = (settings.get(key) or 1 for key in ("num_beams", "num_return_sequences"))
    samples = beams == 1 and bool(settings.get("do_sample"))
    require("num_return_sequences", sequences <= beams or samples, "at most num_beams")
    stopping, cache = settings.get("early_stopping"), settings.get("cache_implementation")
    require("early_stopping", stopping in (True, False, "never"), "true, false or never")
    require("cache_implementation", cache in known("caches"), " or ".join(known("caches")))
