"""From a config to a blueprint. Nothing here knows of files or torch."""

from collections.abc import Mapping
from typing import Any

from shardprep.errors import ShardprepError
from shardprep.families.blueprint import Blueprint
from shardprep.families.config import Config
from shardprep.families.llama_like import LlamaLike
from shardprep.families.table import FAMILIES, MULTIMODAL, Multimodal

SUPPORTED = sorted([*FAMILIES, *MULTIMODAL])

_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_CLASSIFIER_HEADS = ("score.", "classifier.", "qa_outputs.", "classification_head.")


def describe(values: Mapping[str, Any]) -> Blueprint:
    model_type = values.get("model_type")
    if model_type not in SUPPORTED:
        raise _unsupported(model_type, needs_code="auto_map" in values)
    if model_type in MULTIMODAL:
        return _describe_multimodal(MULTIMODAL[model_type], values)
    family = FAMILIES[model_type]
    config = Config(values, family.defaults)
    model = _blank(config)
    model.never_rounded = family.never_rounded
    family.describe(model, config)
    return model


def _blank(config: Config) -> Blueprint:
    model = Blueprint(tie_head=config.flag("tie_word_embeddings"))
    architecture = str((config.items("architectures") or _GENERATORS)[0])
    if not architecture.endswith(_GENERATORS):
        model.task = "bare" if architecture.endswith("Model") else "classification"
    if model.task == "classification":
        model.copied.update({head: head for head in _CLASSIFIER_HEADS})
    return model


def _describe_multimodal(wrapper: Multimodal, values: Mapping[str, Any]) -> Blueprint:
    text = values.get("text_config")
    if not isinstance(text, dict):
        raise ShardprepError("config.json has no text_config. Restore it from the original model.")
    text_type = text.get("model_type", wrapper.text_type)
    family = FAMILIES.get(str(text_type))
    if family is None or not isinstance(family.describe, LlamaLike):
        raise _unsupported(text_type, needs_code=False)
    model = _blank(Config(values, {"tie_word_embeddings": wrapper.tied}))
    model.prefix = wrapper.text_prefix
    model.copied.update(wrapper.vision)
    family.describe(model, Config(text, family.defaults), wrapper.text_body)
    return model


def _unsupported(model_type: object, needs_code: bool) -> ShardprepError:
    if needs_code:
        cause = (
            f"Model type {model_type!r:.80} needs the repository's own code (auto_map), which "
            "shardprep never runs. Use a copy converted to transformers' built-in classes."
        )
    elif model_type is None:
        cause = "config.json has no model_type. Restore it from the original model."
    else:
        cause = f"Model type {model_type!r:.80} is not supported."
    return ShardprepError(f"{cause} Supported types: {', '.join(SUPPORTED)}.")
