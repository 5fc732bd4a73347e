"""Sorts an adapter's tensors by their keys, as peft saves them or as they are during training."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from shardprep.base.errors import some_of
from shardprep.families.names import Aliases, is_stale_buffer
from shardprep.prepare.adapter.settings import LoraConfig
from shardprep.tensors.tensor import Tensor

_PREFIX = re.compile(r"^(module\.)*base_model\.model\.")
_NAMED = re.compile(r"\.(?:lora_A|lora_embedding_A)\.(?!weight$)([^.]+)")
_HOLDERS = r"(\.(?:lora_\w+|modules_to_save|trainable_tokens_delta))"
_LORA = re.compile(
    r"(.+)\.lora_(A(?=\.weight)|B(?=\.weight)|B\.bias|embedding_[AB]|magnitude_vector)(?:\.weight)?"
)
_TOKENS = ".token_adapter.trainable_tokens_delta"
_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.|$)")


@dataclass
class Sorted:
    base: dict[str, Tensor] = field(default_factory=dict)  # replace the model's own tensors
    copies: dict[str, Tensor] = field(default_factory=dict)  # replace one use of a tensor
    tokens: dict[str, Tensor] = field(default_factory=dict)  # by module: some of its rows
    wrapped: dict[str, list[str]] = field(default_factory=dict)  # by module: its names in `base`
    # By module, with a `.base_layer` for each wrapper outside this one, and then by part.
    loras: dict[str, dict[str, Tensor]] = field(default_factory=lambda: defaultdict(dict))


def sort_keys(tensors: Mapping[str, Tensor], settings: LoraConfig) -> Sorted:
    found = Sorted()
    for key, tensor in _as_saved(tensors, settings):
        if lora := _LORA.fullmatch(key):
            found.loras[lora[1]][lora[2]] = tensor
        elif key.endswith(_TOKENS):
            found.tokens[unwrapped(key.removesuffix(_TOKENS))] = tensor
        elif not (is_stale_buffer(unwrapped(key)) or ".trainable_tokens_original" in key):
            name = unwrapped(key).replace(".modules_to_save.", ".")
            is_copy = ".original_module." not in key and settings.trains_a_copy(name)
            (found.copies if is_copy or ".modules_to_save." in key else found.base)[name] = tensor
            if ".base_layer." in key:
                found.wrapped.setdefault(key.partition(".base_layer.")[0], []).append(name)
    return found


def unwrapped(key: str) -> str:
    return _WRAPPERS.sub("", key)


def _as_saved(tensors: Mapping[str, Tensor], settings: LoraConfig) -> Iterator[tuple[str, Tensor]]:
    """During training, keys also hold the adapter's name, and those of the trainer's wrappers."""
    names = {named[1] for named in map(_NAMED.search, tensors) if named} or {"default"}
    if len(names) > 1 and "default" not in names:
        cure = "Save the one to merge with peft's save_pretrained, and give that."
        raise settings.refusal(f"holds several adapters: {some_of(sorted(names))}", cure)
    chosen = "default" if "default" in names else min(names)
    holders = re.compile(rf"{_HOLDERS}\.({'|'.join(map(re.escape, names))})(?=\.|$)")
    for key, tensor in tensors.items():
        if not (named := holders.search(key)) or named[2] == chosen:
            inner = Aliases()(f".{key}")[1:]  # the dot keeps `model.`, which patterns may name
            yield holders.sub(r"\1", _PREFIX.sub("", inner)), tensor
