"""Records what transformers' own code says about each supported model type.

`plan` and `split` run without transformers, and read the record instead. Run this after adding a
family or changing the pinned transformers.
"""

import dataclasses
import json
import types
import typing

import transformers
from transformers.activations import ACT2CLS
from transformers.configuration_utils import ALLOWED_ATTN_LAYER_TYPES
from transformers.generation.configuration_utils import ALL_CACHE_IMPLEMENTATIONS

from shardprep.families import SUPPORTED
from shardprep.families.configs.config import LOADS_AS
from shardprep.families.configs.schema import RECORD

AUTO_CLASSES = (
    "AutoModel",
    "AutoModelForCausalLM",
    "AutoModelForImageTextToText",
    "AutoModelForQuestionAnswering",
    "AutoModelForSeq2SeqLM",
    "AutoModelForSequenceClassification",
    "AutoModelForTextEncoding",
    "AutoModelForTokenClassification",
)
JSON_TYPES = {bool: "bool", int: "int", float: "float", str: "str", type(None): "null"}
COMMON = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}


def kinds_of(annotation):
    """The kinds of JSON value that transformers accepts for it, as `schema.Field` spells them."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return list(dict.fromkeys(kind for option in arguments for kind in kinds_of(option)))
    if origin is typing.Literal:
        return [f"={value}" for value in arguments]
    if origin is list:
        return [f"list of {kind}" for kind in kinds_of(arguments[0])]
    if (container := origin or annotation) in (list, dict):
        return [container.__name__]
    if annotation is typing.Any or isinstance(annotation, str | typing.ForwardRef):
        return [*JSON_TYPES.values(), "list", "dict"]
    return [JSON_TYPES[annotation]] if annotation in JSON_TYPES else []


def fields_of(config_class):
    fields = {}
    for field in dataclasses.fields(config_class):
        default = field.default_factory() if callable(field.default_factory) else field.default
        fields[field.name] = ["|".join(kinds_of(field.type)), default]
    return fields


def record_config(config_class, configs):
    """Adds it and its sub-configs to `configs`, and returns its key there."""
    name = config_class.model_type or config_class.__name__
    common, parts = fields_of(transformers.PreTrainedConfig), {}
    for key, part in config_class.sub_configs.items():
        spec = config_class.sub_configs_defaults.get(key)
        fixed = part is not transformers.AutoConfig
        part = part if fixed else transformers.CONFIG_MAPPING[spec.model_type]
        parts[key] = [record_config(part, configs), fixed, spec.init_kwargs if spec else {}]
    mappings = {auto: getattr(transformers, auto)._model_mapping for auto in AUTO_CLASSES}
    configs[name] = {
        "fields": {k: v for k, v in fields_of(config_class).items() if v != common.get(k)},
        "aliases": config_class.attribute_map,
        "parts": parts,
        "classes": {a: m[config_class].__name__ for a, m in mappings.items() if config_class in m},
    }
    return name


def record():
    configs = {}
    for model_type in set(SUPPORTED) - set(LOADS_AS):
        record_config(transformers.CONFIG_MAPPING[model_type], configs)
    settings = vars(transformers.GenerationConfig()).keys() - COMMON
    lines = {
        "version": transformers.__version__,
        "model_types": sorted(transformers.CONFIG_MAPPING.keys()),
        "activations": sorted(ACT2CLS),
        "layer_types": sorted(ALLOWED_ATTN_LAYER_TYPES),
        "caches": sorted({*ALL_CACHE_IMPLEMENTATIONS, "paged"}),
        "generation_settings": sorted(key for key in settings if not key.startswith("_")),
        "common_fields": fields_of(transformers.PreTrainedConfig),
        **{f"config {name}": configs[name] for name in sorted(configs)},
    }
    body = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in lines.items())
    return f"{{\n{body}\n}}\n"


if __name__ == "__main__":
    RECORD.write_text(record())
