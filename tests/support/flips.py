"""Changes to one config field at a time. The fields come from transformers' own code."""

import copy
import dataclasses
import inspect
import os
import random
import re
import typing
from functools import cache
from typing import NamedTuple

import torch
import transformers
from transformers import cache_utils, masking_utils, modeling_rope_utils

from support.models import auto_class, make_config
from support.tiny_configs import TINY_CONFIGS

ABSENT = "<absent>"

_READS = re.compile(
    r"""config\.(\w+)\b(?!\()"""
    r"""|attr\(\s*[\w.]*config,\s*"(\w+)\""""
    r"""|"(\w+)" in config_dict"""
)
_OLD_SPELLINGS = re.compile(r"""kwargs\.(?:pop|get|setdefault)\(\s*"(\w+)"|self\.(\w+) = """)
# What shardprep writes itself, what other tests cover, and what is no setting.
_LEFT_OUT = {
    *("dtype", "torch_dtype", "model_type", "architectures", "auto_map", "name_or_path"),
    *("transformers_version", "quantization_config", "text_config", "vision_config"),
    *("json", "AutoConfig"),
}
_WINDOWS = ["full_attention", "sliding_attention"]
_ROPES = [
    {"rope_type": "default", "rope_theta": 50.0},
    {"rope_type": "default", "partial_rotary_factor": 0.5},
    {"rope_type": "linear", "factor": 2.0},
    {"type": "dynamic", "factor": 2.0},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    {"rope_type": "longrope", "factor": 2.0, "short_factor": [1.5] * 8, "long_factor": [2.0] * 8},
    {"rope_type": "linear"},
    {"rope_type": "unheard of"},
]
# Values for the fields whose type does not suggest any, by a pattern for the name.
_BY_NAME = {
    r"(?!is_).*(_act|activation|activation_function|act_fn)": [
        "relu",
        "prelu",
        "xielu",
        "unheard of",
    ],
    r"feed_forward_proj": ["gelu", "gated-silu", "gated-prelu", "a-b", "unheard of"],
    r"layer_types": [
        *(_WINDOWS, _WINDOWS[::-1], _WINDOWS[:1], ["unheard of"] * 2),
        *(["full_attention"] * 2, ["chunked_attention"] * 2, ["linear_attention"] * 2),
    ],
    r"rope_(parameters|scaling)": _ROPES,
    r"(moe|mlp_only|no_rope)_layers": [[], [0], [0, 1], [1, 1]],
    r"attention_types": [[[["local"], 2]], [[["global"], 1]], [[["unheard of"], 2]]],
    r"attention_layers": [["local", "local"], ["global"]],
    r"(attn|experts)_implementation": ["eager"],
    r"per_layer_config": [{"1": {"intermediate_size": 64}}],
    r"id2label|label2id|problem_type": [],
    r".*token_(id|index)": [4, -1, 100_000],
    r"partial_rotary_factor|rotary_pct": [0.5, 1.0],
    r"rope_theta|rope_local_base_freq|rotary_emb_base": [50.0],
    r"kv_sharing_modes": [],  # a list that only the models that have it can fill
    # Smaller than the prompt needs, these would be faults of the input.
    r"(original_)?max_position_embeddings|n_positions|max_seq_len": [256, 0],
    r"vocab_size": [1018, 510, 0],
    r"sliding_window|attention_chunk_size|window_size": [6, 0],
}


class Flip(NamedTuple):
    name: str  # in TINY_CONFIGS
    path: str  # such as "text_config.head_dim"
    value: object

    def __str__(self):
        return f"{self.name}:{self.path}={self.value}"

    def applied_to(self, values):
        holder = values = copy.deepcopy(values)
        *parents, key = self.path.split(".")
        for parent in parents:
            holder = holder[parent]
        holder.pop(key, None)
        if self.value != ABSENT:
            holder[key] = copy.deepcopy(self.value)
        return values


@cache
def _source(owner):
    """Without docstrings, whose examples read fields of other models."""
    return re.sub(r'""".*?"""', "", inspect.getsource(owner), flags=re.S)


def _names(pattern, *owners):
    found = (match for owner in owners for match in pattern.finditer(_source(owner)))
    return {match[match.lastindex] for match in found}


@cache
def _shared_fields():
    shared = (cache_utils, masking_utils, modeling_rope_utils, transformers.AutoConfig)
    common = transformers.PreTrainedConfig.__post_init__
    return _names(_READS, *shared) | _names(_OLD_SPELLINGS, common)


def _classes_that_read(config, module, inside=False):
    if isinstance(module, transformers.PreTrainedModel):
        inside = type(module.config) is type(config)
    own = [c for c in type(module).__mro__ if c.__module__.startswith("transformers.models.")]
    below = (_classes_that_read(config, child, inside) for child in module.children())
    return set(own if inside else ()).union(*below)


@cache
def _typical():
    """For a field that a family reads but does not declare: its type in those that do."""
    classes = {transformers.CONFIG_MAPPING[c["model_type"]] for c in TINY_CONFIGS.values()}
    fields = (f for c in sorted(classes, key=str) for f in dataclasses.fields(c))
    return {field.name: field.type for field in fields}


def _fields(config, model, shared):
    """Declared, spelled otherwise, or read by a module that is in the model."""
    classes = _classes_that_read(config, model)
    names = {field.name for field in dataclasses.fields(config)}
    names |= {*config.attribute_map, *config.attribute_map.values()}
    names |= _names(_OLD_SPELLINGS, type(config)) | _names(_READS, *classes)
    names |= _shared_fields() if shared else set()
    if "rope_parameters" in names:
        names |= {"rope_scaling", "rope_theta", "partial_rotary_factor"}
    names = {name for name in names if name[0] != "_" or hasattr(type(config), name)}
    is_method = {name for name in names if callable(getattr(config, name, None))}
    return sorted(names - is_method - _LEFT_OUT - {"_attn_implementation", *config.sub_configs})


def _values(config, key):
    declared = {field.name: field.type for field in dataclasses.fields(config)}.get(key)
    now = getattr(config, key, None)
    annotation = declared or _typical().get(key)
    kinds = {type(now), annotation, *typing.get_args(annotation)}
    named = next((v for pattern, v in _BY_NAME.items() if re.fullmatch(pattern, key)), None)
    if named is not None:
        values = named
    elif isinstance(now, list):
        values = [now[::-1], now[:1], now[:1] * len(now), now * 2]
    elif bool in kinds:
        values = [not now]
    elif float in kinds:
        values = [2 * now if now else 0.25, 2.5, 2]
    elif int in kinds:
        values = [2 * now, now + 1, 1, 0] if now else [1, 2, 32, -1]
    else:
        values = ["unheard of"] if str in kinds else [True, False, 4]
    wrong_type = (
        [7 if str in kinds else "seven"] if declared and not isinstance(declared, str) else []
    )
    return [*values, *wrong_type, None, *([ABSENT] if key in vars(config) else [])]


@cache
def flips_of(name):
    """What all families read alike is flipped only in the first config of each model type."""
    config = make_config(name)
    with torch.device("meta"):
        model = auto_class(config).from_config(config)
    first = next(n for n, c in TINY_CONFIGS.items() if c["model_type"] == config.model_type)
    parts = {"": config} | {f"{key}.": getattr(config, key) for key in config.sub_configs}
    text = config.get_text_config()
    text.allow_global_per_layer_attribute_access = True  # such as Gemma 4's head_dim
    return [
        Flip(name, prefix + key, value)
        for prefix, part in parts.items()
        for key in _fields(part, model, shared=name == first and part is text)
        for value in {repr(value): value for value in _values(part, key)}.values()
    ]


def these_or_all(these, cases):
    return list(cases if os.environ.get("SHARDPREP_TEST_ALL") else these)


def sample(cases, count, seed=""):
    """The same `count` on every run, or all of them where SHARDPREP_TEST_ALL is set."""
    if os.environ.get("SHARDPREP_TEST_ALL"):
        return list(cases)
    return random.Random(seed).sample(list(cases), min(count, len(cases)))
