"""The licence that a model's card states."""

import re

from shardprep import limits
from shardprep.source.repository import Repository

LICENCE_KEYS = ("license", "license_name", "license_link")


def read_licence(model: Repository) -> dict[str, str]:
    """The licence lines of the model card's front matter."""
    if not model.has("README.md"):
        return {}
    card = model.read("README.md", limits.CONFIG_BYTES).decode("utf-8-sig", "replace")
    front = re.match(r"\s*---\s*?\n(.*?)\n---", card, re.DOTALL)
    lines = re.findall(r"^(\w+):\s*(?:- )?['\"]?([^'\"\r\n]+)", front[1] if front else "", re.M)
    return {key: value.strip() for key, value in lines if key in LICENCE_KEYS}
