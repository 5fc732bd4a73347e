"""Typed access to config.json, with transformers' defaults and other spellings of its keys."""

from collections.abc import Mapping
from typing import Any

from shardprep.axes import Heads
from shardprep.errors import ShardprepError


class Config:
    def __init__(self, values: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self.values = {**defaults, **values}

    def size(self, *spellings: str, otherwise: int | None = None, least: int = 1) -> int:
        """The first of the keys that is set. Null counts as unset."""
        for key in spellings:
            if (value := self.values.get(key)) is not None:
                if type(value) is not int or not least <= value < 2**31:
                    raise self.wrong(key, f"a whole number from {least}")
                return value
        if otherwise is None:
            raise ShardprepError(
                f"config.json does not give {spellings[-1]}. Restore it from the original model."
            )
        return otherwise

    def flag(self, key: str, absent: bool = False) -> bool:
        value = self.values.get(key, absent)
        if value is not None and type(value) is not bool:
            raise self.wrong(key, "true or false")
        return bool(value)

    def items(self, key: str) -> list[Any] | None:
        value = self.values.get(key)
        if value is not None and not isinstance(value, list):
            raise self.wrong(key, "a list")
        return value

    def heads(self, query: int, key_value: int) -> Heads:
        if query % key_value:
            raise ShardprepError(
                f"config.json has {query} attention heads, which {key_value} key/value heads do "
                "not divide. Restore both from the original model."
            )
        return Heads(query, key_value)

    def wrong(self, key: str, expected: str) -> ShardprepError:
        return ShardprepError(
            f"config.json gives {key} as {self.values[key]!r:.60}, and it must be {expected}. "
            "Restore it from the original model."
        )
