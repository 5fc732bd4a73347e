"""`per_layer_config`: the settings in which single layers differ from the whole config."""

from typing import Any

from shardprep.families.configs.config import Config

_KEY = "per_layer_config"


def _overrides(config: Config) -> dict[int, dict[str, Any]]:
    given = config.get(_KEY)
    given = {} if given is None else given
    if not isinstance(given, dict) or not all(
        str(number).isdecimal() and len(str(number)) < 10 and isinstance(settings, dict)
        for number, settings in given.items()
    ):
        raise config.wrong(_KEY, "an object of layers' numbers and their settings")
    return {int(number): settings for number, settings in given.items()}


def layer_size(config: Config, index: int, key: str) -> int:
    size = _overrides(config).get(index, {}).get(key, config.size(key))
    if type(size) is not int or not 1 <= size < 2**31:
        raise config.wrong(_KEY, f"given a whole number from 1 as each {key}")
    return size


def layers_differ_only_in(config: Config, *keys: str) -> None:
    depth = config.size("num_hidden_layers")
    for index, settings in _overrides(config).items():
        if index >= depth or not settings.keys() <= set(keys):
            raise config.wrong(_KEY, f"given only {' and '.join(keys)}, for layers below {depth}")
