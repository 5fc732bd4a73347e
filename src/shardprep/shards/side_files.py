"""The names of the files that travel with the weights: tokenizer, settings, licence, pooling."""

import re
from collections.abc import Container
from fnmatch import fnmatch

from shardprep.base.file_names import LEGAL_FILE
from shardprep.encodings.settings import SETTINGS_FILES

VOCABULARIES = (
    *("tokenizer.json", "tokenizer.model", "tekken.json", "spiece.model"),
    *("sentencepiece.bpe.model", "vocab.json", "vocab.txt", "tiktoken.model"),
)
EDITABLE = ("config.json", "generation_config.json")
_TOKENIZER = (
    *VOCABULARIES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
_PROCESSOR = "*processor_config.json"
_SETTINGS = ("generation_config.json", _PROCESSOR)

# sentence-transformers: a list of the modules that follow the model, each with a folder of its own.
MODULES = "modules.json"
_PIPELINE = (MODULES, "config_sentence_transformers.json", "sentence_*_config.json")
_MODULE_FILE = re.compile(r"(?!\.|rank-)[^/]+/.*\.(json|safetensors|bin|txt)")


def is_tokenizer_file(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in _TOKENIZER)


def _is_at_top(name: str, patterns: tuple[str, ...]) -> bool:
    return "/" not in name and any(fnmatch(name, pattern) for pattern in patterns)


def is_processor_file(name: str) -> bool:
    """A processor holds the tokenizer too."""
    return is_tokenizer_file(name) or _is_at_top(name, (_PROCESSOR,))


def is_side_file(name: str) -> bool:
    """One that transformers reads, or a licence."""
    is_settings = _is_at_top(name, (*_SETTINGS, *SETTINGS_FILES))
    return is_settings or is_tokenizer_file(name) or bool(LEGAL_FILE.fullmatch(name))


def is_pipeline_file(name: str) -> bool:
    return _is_at_top(name, _PIPELINE) or bool(_MODULE_FILE.fullmatch(name))


def has_tokenizer(names: Container[str]) -> bool:
    return any(name in names for name in VOCABULARIES)
