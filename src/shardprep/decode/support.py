"""What a model can use: CUDA graphs in `generate`, and the server's paged step.

Each reason against either completes "since ..." or "because ...".
"""

import sys
from collections.abc import Callable, Mapping
from itertools import product
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from shardprep.decode.attention import AttentionLayer, AttentionSwitch
from shardprep.decode.static_cache import filled
from shardprep.ops.attention import AttentionSpec

NO_MEMORY = "the GPU has no memory left for it"

_OURS = ("torch", "transformers", "shardprep")
_WINDOW_MASKS = {"create_sliding_window_causal_mask", "create_chunked_causal_mask"}
_COUNT_FROM_THE_END = ("gpt_neo", "mpt")  # they take a cache's last place to be the newest token's
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
_UNDERSTOOD_TENSORS = {"s_aux", "position_ids", "cache_position"}
_OWN_ATTENTION = "it computes attention in its own way"
_TRACED_TOKENS = 3


class Unsupported(Exception):
    """A reason why a model must take the slower way. Any other exception is an error."""


def _in_the_model(model: Any, use: Literal["graphs", "pages"]) -> str | None:
    """What needs no trial, and what would show only in a long sequence."""
    if model.config.is_encoder_decoder:
        return "this model has an encoder"
    config = model.config.get_text_config()
    if use == "graphs":
        if config.model_type in _COUNT_FROM_THE_END:
            return f"{config.model_type} can't use a cache of fixed size"
        if (attention := config._attn_implementation) not in ("sdpa", "eager"):
            return f"attn_implementation is {attention}, and neither sdpa nor eager"
        if model.training or torch.is_autocast_enabled(model.device.type):
            return "the model is in training mode, or under autocast"
    elif others := set(getattr(config, "layer_types", None) or ()) - _PLAIN_LAYERS:
        return f"it has layers of type {min(others)}"
    elif getattr(config, "index_topk", None):
        return "an indexer picks the keys that it attends to"
    elif getattr(config, "attn_temperature_tuning", False):
        return "it scales queries by their place in the batch"
    elif "longrope" in str(getattr(config, "rope_parameters", "")):
        return "its rotary frequencies depend on the longest sequence in the batch"
    return None


def why_no_graph(
    model: Any, cache: Any, inputs: Mapping[str, Any], mask: Any, length: int
) -> str | None:
    """Why a replay of this step would give a wrong result. `length` is the cache's."""
    if reason := _in_the_model(model, "graphs") or _in_the_cache(model, cache):
        return reason
    for path, module in model.named_modules():
        if path and _runs_other_code(module):
            return f"{path} has a hook or code of the script's own, which a replay would skip"
    if inputs.get("output_attentions"):
        return "output_attentions is set"
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape[1:] == (length + 1,)):
        return "the attention mask is not one value for each token"
    for name, value in inputs.items():
        if not isinstance(value, Tensor | int | float | str | None):
            return f"{name} is a {type(value).__name__}"
    return None


def _runs_other_code(module: nn.Module) -> bool:
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    code = (type(module), vars(module).get("forward", nn.Module), *hooks)
    return any(str(getattr(one, "__module__", "")).partition(".")[0] not in _OURS for one in code)


def _in_the_cache(model: Any, cache: Any) -> str | None:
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


class _TracedMask(Tensor):
    """Stands for a mask on its way to the attention function. The paged step will have none."""

    window: int | None  # None if it is neither causal nor a sliding window

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise Unsupported(_OWN_ATTENTION)


def trace_attention(model: Any) -> list[AttentionLayer]:
    """What a forward pass asks of attention, if pages will do for it."""
    if reason := _in_the_model(model, "pages"):
        raise Unsupported(reason)
    layers: list[AttentionLayer] = []
    # As when the model is loaded in any other way, PyTorch's attention leaves scores uncapped.
    caps = model.config.get_text_config()._attn_implementation != "sdpa"

    def record(
        _: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        tensors = {name for name, given in options.items() if isinstance(given, Tensor)}
        is_plain = isinstance(attention_mask, _TracedMask) and key.shape[1:3] == value.shape[1:3]
        if not is_plain or tensors - _UNDERSTOOD_TENSORS or key.shape[2] != _TRACED_TOKENS:
            raise Unsupported("its attention takes more than queries, keys and values")
        if attention_mask.window is None:
            raise Unsupported("its mask is neither causal nor a sliding window")
        sinks = options.get("s_aux")
        spec = AttentionSpec(
            scale=float(options.get("scaling") or query.shape[3] ** -0.5),
            window=attention_mask.window,
            cap=float((caps and options.get("softcap")) or 0),
            sinks=None if sinks is None else sinks.detach().float().flatten(),
        )
        layers.append(AttentionLayer(spec, key.shape[1], key.shape[3], value.shape[3], value.dtype))
        return value.new_zeros(1, _TRACED_TOKENS, query.shape[1], value.shape[3]), None

    ones = torch.ones(1, _TRACED_TOKENS, dtype=torch.long, device=model.device)
    with AttentionSwitch(model).set_to("shardprep_trace", record, _trace_mask):
        model(input_ids=ones, attention_mask=ones, use_cache=False)
    if not layers:
        raise Unsupported(_OWN_ATTENTION)
    return layers


def _trace_mask(
    *, mask_function: Callable[..., Tensor], local_size: int | None = None, **options: Any
) -> _TracedMask:
    """Not every model tells attention its window, but all tell the mask. Tried at its edges."""
    edge = local_size or 2**20
    # As scalars on the host, since an index out of range on a GPU would end the process.
    places = torch.tensor([0, 1, 2, edge - 1, edge, edge + 1, 2 * edge - 1, 2 * edge], device="cpu")
    zero, window = places[0], local_size or 4 * edge
    try:
        is_plain = not options.get("use_vmap") and all(
            bool(mask_function(zero, zero, query, key)) == bool(0 <= query - key < window)
            for query, key in product(places, places)
        )
    except IndexError:  # it looks up something about each token
        is_plain = False
    mask = zero.as_subclass(_TracedMask)
    mask.window = (local_size or 0) if is_plain else None
    return mask
