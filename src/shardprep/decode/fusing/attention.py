"""Llama's attention layer and its copies, with the head norms and rotations in one kernel."""

import sys
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

import transformers
from torch import Tensor, nn

from shardprep.ops.norms import Norm, rotate

_WINDOW = {"sliding_window": "sliding_window"}
_WINDOW_IN_CONFIG = {"sliding_window": "config.sliding_window"}
# For each class: what more it tells the attention function, and where it keeps that.
CLASSES: dict[str, dict[str, str]] = {
    "LlamaAttention": {},
    "GraniteAttention": {},
    "GemmaAttention": {},
    "Gemma2Attention": _WINDOW | {"softcap": "attn_logit_softcapping"},
    "Gemma3Attention": _WINDOW,
    "MinistralAttention": _WINDOW,
    "MistralAttention": _WINDOW_IN_CONFIG,
    "MixtralAttention": _WINDOW_IN_CONFIG,
    "Qwen2Attention": _WINDOW,
    "Qwen2MoeAttention": {},
    "Qwen3Attention": _WINDOW,
    "Qwen3MoeAttention": _WINDOW,
}


def fused_attention(layer: Any, norms: Mapping[nn.Module, Norm]) -> Callable[..., Any] | None:
    names = CLASSES.get(type(layer).__name__)
    if names is None or layer.head_dim % 2:
        return None
    head_norms = None
    if hasattr(layer, "q_norm"):
        head_norms = norms.get(layer.q_norm), norms.get(layer.k_norm)
        if not (head_norms[0] and head_norms[1] and head_norms[0][1:] == head_norms[1][1:]):
            return None
    both: Any = head_norms
    settings = {name: attrgetter(path)(layer) for name, path in names.items()}
    eager = sys.modules[type(layer).__module__].eager_attention_forward
    functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS

    def forward(
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
        cache: Any = None,
        past_key_values: Any = None,  # its name in older transformers
        **kwargs: Any,
    ) -> Any:
        queries, keys, values = (
            projection(hidden_states).unflatten(-1, (-1, layer.head_dim))
            for projection in (layer.q_proj, layer.k_proj, layer.v_proj)
        )
        queries, keys = rotate(queries, keys, *position_embeddings, both)
        queries, keys, values = (heads.transpose(1, 2) for heads in (queries, keys, values))
        cache = past_key_values if cache is None else cache
        if cache is not None:
            keys, values = cache.update(keys, values, layer.layer_idx)
        attend = functions.get_interface(layer.config._attn_implementation, eager)
        options = {"dropout": 0.0, "scaling": layer.scaling, **settings, **kwargs}
        outputs, weights = attend(layer, queries, keys, values, attention_mask, **options)
        return layer.o_proj(outputs.reshape(*hidden_states.shape[:-1], -1)), weights

    return forward
