"""Why a graph would give a wrong result. Each reason completes "since ..."."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from shardprep.decode.cache import filled

_OURS = ("torch", "transformers", "shardprep")
_WINDOW_MASKS = {"create_sliding_window_causal_mask", "create_chunked_causal_mask"}
# These take the last place in the cache to be the newest token's.
_COUNT_FROM_THE_END = ("gpt_neo", "mpt")


def in_the_model(model: Any) -> str | None:
    decoder = model.get_decoder()
    if model.config.is_encoder_decoder:
        return "this model has an encoder"
    if decoder.config.model_type in _COUNT_FROM_THE_END:
        return f"{decoder.config.model_type} can't use a cache of fixed size"
    if (attention := decoder.config._attn_implementation) not in ("sdpa", "eager"):
        return f"attn_implementation is {attention}, and neither sdpa nor eager"
    if model.training or torch.is_autocast_enabled(model.device.type):
        return "the model is in training mode, or under autocast"
    for path, module in model.named_modules():
        if path and _runs_other_code(module):
            return f"{path} has a hook or code of the script's own, which a replay would skip"
    return None


def _runs_other_code(module: nn.Module) -> bool:
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    code = (type(module), vars(module).get("forward", nn.Module), *hooks)
    return any(str(getattr(one, "__module__", "")).partition(".")[0] not in _OURS for one in code)


def in_the_cache(model: Any, cache: Any) -> str | None:
    if type(cache) is not DynamicCache or cache.offloading:
        return f"the cache is a {type(cache).__name__}, or offloaded"
    for layer in filled(cache):
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            return f"the cache has a {type(layer).__name__}"
        if getattr(layer, "record_past", False):
            return "the cache must be able to take back a draft"
        if layer.get_seq_length() != cache.get_seq_length() or layer.keys.ndim != 4:
            return "the cache's layers differ in their length"
    code = vars(sys.modules[type(model.get_decoder()).__module__])
    if any(cache.is_sliding) and not _WINDOW_MASKS & code.keys():
        return "the config has a sliding_window, for which this model makes no mask"
    return None


def in_the_inputs(inputs: Mapping[str, Any], mask: Any, length: int) -> str | None:
    if inputs.get("output_attentions"):
        return "output_attentions is set"
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape[1:] == (length + 1,)):
        return "the attention mask is not one value for each token"
    for name, value in inputs.items():
        if not isinstance(value, Tensor | int | float | str | None):
            return f"{name} is a {type(value).__name__}"
    return None
