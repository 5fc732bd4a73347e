"""What transformers declares of each config, as scripts/record_transformers.py recorded it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

RECORD = Path(__file__).with_name("transformers.json")

_WORDS = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number with a decimal point",
    "str": "text",
    "list": "a list",
    "dict": "an object",
    "list of int": "a list of whole numbers",
    "list of float": "a list of numbers with a decimal point",
    "list of str": "a list of texts",
}


class Field(NamedTuple):
    kinds: str  # such as "int|list of int|null"; "=x" is the text x itself
    default: Any

    def accepts(self, value: object) -> bool:
        kinds = self.kinds.split("|")
        items = [kind.removeprefix("list of ") for kind in kinds if kind.startswith("list of ")]
        if items and isinstance(value, list) and "list" not in kinds:
            return all(any(_is(item, kind) for kind in items) for item in value)
        return any(_is(value, kind) for kind in kinds)

    @property
    def expected(self) -> str:
        return " or ".join(_WORDS.get(kind, kind.lstrip("=")) for kind in self.kinds.split("|"))


def _is(value: object, kind: str) -> bool:
    """As strict as transformers, for which 1 is neither a float nor true."""
    if kind.startswith("list of "):
        return isinstance(value, list) and all(_is(item, kind[8:]) for item in value)
    if kind.startswith("="):
        return value == kind[1:]
    if isinstance(value, dict) and value.keys() == {"__float__"}:  # how it writes an infinity
        return kind == "float"
    return kind == ("null" if value is None else type(value).__name__)


class Subconfig(NamedTuple):
    """A config inside another."""

    model_type: str
    fixed: bool  # whether its own model_type is ignored
    when_absent: dict[str, Any]


@dataclass(frozen=True)
class Schema:
    fields: Mapping[str, Field]
    aliases: Mapping[str, str]
    parts: Mapping[str, Subconfig]
    classes: Mapping[str, str]  # Auto class -> the class that it builds


@cache
def _record() -> dict[str, Any]:
    return dict(json.loads(RECORD.read_bytes()))


def known(what: str) -> list[str]:
    """transformers' model_types, activations, layer_types, caches or generation_settings."""
    return list(_record()[what])


def recorded_version() -> str:
    return str(_record()["version"])


def has_schema(model_type: object) -> bool:
    return f"config {model_type}" in _record()


@cache
def schema_of(model_type: str) -> Schema:
    entry = _record()[f"config {model_type}"]
    fields = _record()["common_fields"] | entry["fields"]
    return Schema(
        {name: Field(*field) for name, field in fields.items()},
        entry["aliases"],
        {key: Subconfig(*part) for key, part in entry["parts"].items()},
        entry["classes"],
    )
