"""The small files that travel with the weights: tokenizer, settings, licence and pooling."""

import json
import re
from collections.abc import Container
from fnmatch import fnmatch

from shardprep.base import limits
from shardprep.base.errors import ShardprepError
from shardprep.checkpoints.licence import LEGAL_FILE
from shardprep.storage.files import damaged
from shardprep.storage.location import TEMPLATES, Repository

VOCABULARIES = (
    *("tokenizer.json", "tokenizer.model", "tekken.json", "spiece.model"),
    *("sentencepiece.bpe.model", "vocab.json", "vocab.txt"),
)
EDITABLE = ("config.json", "generation_config.json")
_TOKENIZER = (
    *VOCABULARIES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", f"{TEMPLATES}/*.jinja"),
)
_SETTINGS = ("generation_config.json", "*processor_config.json")

# sentence-transformers: a list of the modules that follow the model, each with a folder of its own.
_MODULES = "modules.json"
_PIPELINE = (_MODULES, "config_sentence_transformers.json", "sentence_*_config.json")
_MODULE_FILE = re.compile(r"(?!\.|rank-)[^/]+/.*\.(json|safetensors|bin|txt)")


def is_tokenizer_file(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in _TOKENIZER)


def _is_at_top(name: str, patterns: tuple[str, ...]) -> bool:
    return "/" not in name and any(fnmatch(name, pattern) for pattern in patterns)


def is_format_1_file(name: str) -> bool:
    """One that transformers reads, or a licence: all that format 1 holds."""
    return (
        _is_at_top(name, _SETTINGS) or is_tokenizer_file(name) or bool(LEGAL_FILE.fullmatch(name))
    )


def is_pipeline_file(name: str) -> bool:
    return _is_at_top(name, _PIPELINE) or bool(_MODULE_FILE.fullmatch(name))


def has_tokenizer(names: Container[str]) -> bool:
    return any(name in names for name in VOCABULARIES)


def side_file_names(model: Repository) -> list[str]:
    names, folders = model.names(), _module_folders(model)
    found = list(filter(is_format_1_file, names))
    if model.has(_MODULES):
        pipeline = filter(is_pipeline_file, names)
        found += [name for name in pipeline if "/" not in name or name.startswith(folders)]
    return sorted(filter(model.has, found))


def _module_folders(model: Repository) -> tuple[str, ...]:
    if not model.has(_MODULES):
        return ()
    try:
        modules = json.loads(model.read(_MODULES, limits.CONFIG_BYTES))
        return tuple(module["path"].rstrip("/") + "/" for module in modules)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise damaged(f"{model.label}/{_MODULES}", "it is not a list of modules") from None


def require_tokenizer(model: Repository) -> None:
    if not has_tokenizer(model.names()):
        raise ShardprepError(
            f"{model.label} has no tokenizer files. Give --tokenizer the base model."
        )
