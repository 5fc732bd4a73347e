"""The licence that a model's card states."""

import re

import yaml

from shardprep.base.json_files import as_plain_utf8
from shardprep.base.messages import say
from shardprep.shards.history import LICENCE_KEYS
from shardprep.storage.location import Location

CARD = "README.md"

_FRONT_MATTER_BYTES = 1_000_000  # room for thousands of benchmark results
_LONGEST_VALUE = 2000
_NOTHING = ("", "~", "null", "Null", "NULL")

Value = str | list[str]


def read_licence(model: Location) -> dict[str, str]:
    """From the card's front matter. A list of licences becomes one string, `[mit, other]`."""
    metadata = _front_matter(model) if model.has(CARD) else {}
    licence = {}
    for key in LICENCE_KEYS:
        if value := _plain(metadata.get(key)):
            licence[key] = value if isinstance(value, str) else _flow_list(value)
    return licence or (read_licence(model.whole) if model.whole else {})


def licence_metadata(licence: dict[str, str]) -> dict[str, Value]:
    """A manifest's licence, for a card.

    Each value is read as YAML, since it may be a list, or in a manifest from 0.1 the raw rest of
    a line, such as `mit # a comment` or `>-`.
    """
    metadata = {}
    for key, text in licence.items():
        parsed = _parse(text[:_LONGEST_VALUE])
        if value := _plain(parsed if isinstance(parsed, str | list) else text):
            metadata[key] = value
    return metadata


def _front_matter(model: Location) -> dict[str, object]:
    with model.local_path(CARD).open("rb") as file:
        head = as_plain_utf8(file.read(_FRONT_MATTER_BYTES)).decode(errors="replace")
    first, *rest = re.split(r"\r\n?|\n", head.lstrip())
    if first.rstrip() != "---":
        return {}
    end = next((index for index, line in enumerate(rest) if line.rstrip() == "---"), None)
    metadata = None if end is None else _parse("\n".join(rest[:end]))
    if not isinstance(metadata, dict) and metadata != "":
        fault = "has no closing ---" if end is None else "is not a valid YAML mapping"
        say(f"Warning: the front matter of {model.label}/{CARD} {fault}, so no licence is noted.")
    return metadata if isinstance(metadata, dict) else {}


def _parse(text: str) -> object:
    """None if it is not YAML. The base loader builds only strings, lists and mappings."""
    try:
        return yaml.load(text, yaml.BaseLoader) or ""
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError):
        return None


def _plain(value: object) -> Value:
    """Empty unless it is some text or a short list of texts."""
    items = value if isinstance(value, list) else [value]
    texts = [item.strip()[:_LONGEST_VALUE] for item in items[:16] if isinstance(item, str)]
    texts = [text for text in texts if text not in _NOTHING]
    return texts[0] if len(texts) == 1 else texts


def _flow_list(texts: list[str]) -> str:
    return yaml.safe_dump(texts, default_flow_style=True, width=10**6).strip()
