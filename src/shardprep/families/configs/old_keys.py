"""Old spellings that a config class converts as it is built, which its aliases don't show."""

from shardprep.families.configs.config import Config

_ROTARY_KEYS = ("rope_scaling", "rope_theta")


def overriding(config: Config, old: str, key: str) -> str:
    """The key that counts, where an old spelling overrides today's."""
    return old if config.gives(old) else key


def nested(config: Config) -> Config:
    """Qwen2-VL's first configs have no text_config, and its keys at the top level."""
    inner = config.part("text_config")
    assert inner
    keys = {*_ROTARY_KEYS, *(key for key in inner.schema.fields if not config.declares(key))}
    text = {key: value for key, value in config.given.items() if key in keys}
    rest = {key: value for key, value in config.given.items() if key not in keys}
    return Config(rest | {"text_config": text}, config.model_type)
