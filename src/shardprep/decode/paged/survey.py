"""Finds out from one forward pass what a model asks of attention, or why pages won't do for it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from shardprep.decode.paged.attention import AttentionSwitch, Layer

_NAME, _TOKENS = "shardprep_survey", 3
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
_UNDERSTOOD_TENSORS = {"s_aux", "position_ids", "cache_position"}


class Unsuitable(Exception):
    """Its text follows "because"."""


class _Mask(NamedTuple):
    window: int


def survey(model: Any) -> list[Layer]:
    _check_config(model)
    layers: list[Layer] = []
    # As when the model is loaded in any other way, PyTorch's attention leaves scores uncapped.
    caps = model.config.get_text_config()._attn_implementation != "sdpa"

    def record(
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: object = None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        tensors = {name for name, given in options.items() if isinstance(given, Tensor)}
        is_plain = isinstance(attention_mask, _Mask) and key.shape[1:3] == value.shape[1:3]
        if not is_plain or tensors - _UNDERSTOOD_TENSORS or key.shape[2] != _TOKENS:
            raise Unsuitable("its attention takes more than queries, keys and values")
        assert isinstance(attention_mask, _Mask)
        sinks = options.get("s_aux")
        layers.append(
            Layer(
                key_shape=(key.shape[1], key.shape[3]),
                value_shape=(value.shape[1], value.shape[3]),
                dtype=value.dtype,
                scale=float(options.get("scaling") or query.shape[3] ** -0.5),
                window=attention_mask.window,
                cap=float((caps and options.get("softcap")) or 0),
                sinks=None if sinks is None else sinks.detach().float().flatten(),
            )
        )
        return value.new_zeros(1, _TOKENS, query.shape[1], value.shape[3]), None

    transformers.AttentionMaskInterface.register(_NAME, _describe_mask)
    ones = torch.ones(1, _TOKENS, dtype=torch.long, device=model.device)
    try:
        with AttentionSwitch(model).set_to(_NAME, record):
            model(input_ids=ones, attention_mask=ones, use_cache=False)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError):  # it used the mask itself
        layers.clear()
    if not layers:
        raise Unsuitable("it computes attention in its own way")
    return layers


def _check_config(model: Any) -> None:
    """For what would show only in a long sequence, and what needs no trial."""
    config = model.config.get_text_config()
    if model.config.is_encoder_decoder:
        raise Unsuitable("it has an encoder")
    if others := set(getattr(config, "layer_types", None) or ()) - _PLAIN_LAYERS:
        raise Unsuitable(f"it has layers of type {min(others)}")
    if getattr(model, "_is_stateful", False):
        raise Unsuitable("its layers keep a state besides keys and values")
    if getattr(config, "index_topk", None):
        raise Unsuitable("an indexer picks the keys that it attends to")
    if getattr(config, "attn_temperature_tuning", False):
        raise Unsuitable("it scales queries by their place in the batch")
    if "longrope" in str(getattr(config, "rope_parameters", "")):
        raise Unsuitable("its rotary frequencies depend on the longest sequence in the batch")


def _describe_mask(
    *, mask_function: Callable[..., Tensor], local_size: int | None = None, **options: Any
) -> _Mask:
    """Not every model tells attention its window, but all tell the mask. Tried at its edges."""
    edge = local_size or 2**20
    places = [0, 1, 2, edge - 1, edge, edge + 1, 2 * edge - 1, 2 * edge]
    keys = torch.tensor(places, device=options.get("device"))
    queries, zero = keys[:, None], keys[0]
    expected = (keys <= queries) & (queries - keys < (local_size or 4 * edge))
    if options.get("use_vmap") or (mask_function(zero, zero, queries, keys) != expected).any():
        raise Unsuitable("its mask is neither causal nor a sliding window")
    return _Mask(local_size or 0)
