"""The small files that travel with the weights: tokenizer, generation settings and licence."""

import re
from collections.abc import Container
from fnmatch import fnmatch

from shardprep import limits
from shardprep.errors import ShardprepError
from shardprep.json_files import as_plain_utf8
from shardprep.source.repository import TEMPLATES, Repository

VOCABULARIES = (
    *("tokenizer.json", "tokenizer.model", "tekken.json", "spiece.model"),
    *("sentencepiece.bpe.model", "vocab.json", "vocab.txt"),
)
_TOKENIZER = (
    *VOCABULARIES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", f"{TEMPLATES}/*.jinja"),
)
_SETTINGS = ("generation_config.json", "*processor_config.json")
_LEGAL = re.compile(r"(LICEN[CS]E|NOTICE|USE_POLICY|USAGE_POLICY)[\w-]*(\.md|\.txt)?", re.I)


def is_tokenizer_file(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in _TOKENIZER)


def is_companion(name: str) -> bool:
    setting = "/" not in name and any(fnmatch(name, pattern) for pattern in _SETTINGS)
    return setting or is_tokenizer_file(name) or _LEGAL.fullmatch(name) is not None


def has_tokenizer(names: Container[str]) -> bool:
    return any(name in names for name in VOCABULARIES)


def read_companions(model: Repository, tokenizer: Repository | None = None) -> dict[str, bytes]:
    """With `tokenizer`, all tokenizer files come from there, so that two are never mixed."""
    if tokenizer and not has_tokenizer(tokenizer.names()):
        raise ShardprepError(
            f"{tokenizer.label} has no tokenizer files. Give --tokenizer the base model."
        )
    owners = {name: model for name in model.names() if not is_tokenizer_file(name)}
    owner = tokenizer or model
    owners |= {name: owner for name in owner.names() if is_tokenizer_file(name)}
    files = {}
    for name, owner in sorted(owners.items()):
        if is_companion(name) and owner.has(name):
            data = owner.read(name, limits.SMALL_FILE_BYTES)
            files[name] = as_plain_utf8(data) if name.endswith(".json") else data
    return files
