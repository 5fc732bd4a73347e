"""Fewer and larger kernels for a loaded model. It is for inference, and copies no weight."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from shardprep.decode.siblings import join
from shardprep.ops.experts import PackedExperts
from shardprep.ops.norms import Norm, plain_rms_norm, rms_norm, rotate
from shardprep.ops.weight import PackedWeight

_ATTENTION, _MLP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
_EPSILONS = ("variance_epsilon", "eps")
_WINDOW = {"sliding_window": "sliding_window"}
_WINDOW_IN_CONFIG = {"sliding_window": "config.sliding_window"}
# Llama's attention layer and its copies: what more each tells the attention function, and where it
# keeps that.
ATTENTION_CLASSES: dict[str, dict[str, str]] = {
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


class Fusion:
    def __init__(self, model: Any) -> None:
        self._forwards: dict[nn.Module, Callable[..., Any]] = {}
        # A parameter can't take the data of a tensor that was made in inference mode.
        with torch.inference_mode(False), torch.no_grad():
            norms = find_norms(decoder := model.get_decoder())
            self._forwards |= {module: _fused_norm(module, norm) for module, norm in norms.items()}
            for module in decoder.modules():
                attention = _fused_attention(module, norms)
                if forward := attention or _fused_experts(module):
                    self._forwards[module] = forward
                self._join(module, _ATTENTION, contiguous=not attention)
                self._join(module, _MLP, contiguous=False)

    def _join(self, parent: nn.Module, names: tuple[str, ...], contiguous: bool) -> None:
        layers: list[Any] = [getattr(parent, name, None) for name in names]
        if all(isinstance(layer, nn.Module) for layer in layers) and (siblings := join(layers)):
            for index, layer in enumerate(layers):
                self._forwards[layer] = partial(siblings.outputs_of, index, contiguous)

    @contextmanager
    def applied(self) -> Iterator[None]:
        before = {module: vars(module).get("forward") for module in self._forwards}
        try:
            for module, fused in self._forwards.items():
                module.forward = fused
            yield
        finally:
            for module, forward in before.items():
                vars(module).pop("forward", None)
                if forward:
                    module.forward = forward


def _fused_attention(layer: Any, norms: Mapping[nn.Module, Norm]) -> Callable[..., Any] | None:
    """With the head norms and the rotations in one kernel."""
    names = ATTENTION_CLASSES.get(type(layer).__name__)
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


def find_norms(model: nn.Module) -> dict[nn.Module, Norm]:
    """The RMS norms that one kernel can stand in for. Each family has a class of its own."""
    offsets: dict[object, float | None] = {}
    norms = {}
    for module in model.modules():
        names = vars(module)
        if not type(module).__name__.endswith("RMSNorm") or "forward" in names:
            continue
        own = dict([*module.named_parameters(), *module.named_buffers(), *module.named_children()])
        epsilon = next((names[name] for name in _EPSILONS if name in names), None)
        weight = own.pop("weight", None)
        if own or not (
            isinstance(weight, nn.Parameter) and weight.ndim == 1 and isinstance(epsilon, float)
        ):
            continue
        settings = ascii([item for item in names.items() if not item[0].startswith("_")])
        kind = type(module), len(weight), settings
        if kind not in offsets:
            offsets[kind] = _offset_of(module, len(weight), epsilon)
        if (offset := offsets[kind]) is not None:
            norms[module] = Norm(weight, epsilon, offset)
    return norms


def _offset_of(module: nn.Module, width: int, epsilon: float) -> float | None:
    """By trying it on large rows, and on some as small as epsilon. None if neither fits."""
    noise = partial(torch.randn, generator=torch.Generator().manual_seed(0), device="cpu")
    sizes = torch.tensor([epsilon**0.5, 1, 1000], device="cpu")
    inputs, weight = noise(1, 3, width).float() * sizes[:, None].float(), noise(width).float()
    try:
        outputs = torch.func.functional_call(module, {"weight": weight}, inputs)
    except TypeError:  # it takes a gate too
        return None
    for offset in (0.0, 1.0):
        expected = plain_rms_norm(inputs, Norm(weight, epsilon, offset))
        if outputs.shape == inputs.shape and torch.allclose(outputs, expected, 1e-5, 1e-5):
            return offset
    return None


def _fused_norm(module: nn.Module, norm: Norm) -> Callable[..., Tensor]:
    own = module.forward

    def forward(*args: Any, **kwargs: Any) -> Tensor:
        # With mixed types, the classes differ in which one they return.
        usual = len(args) == 1 and not kwargs and args[0].dtype == norm.weight.dtype
        if usual and args[0].shape[-1] == len(norm.weight) and args[0].numel():
            return rms_norm(args[0], norm)
        outputs: Tensor = own(*args, **kwargs)
        return outputs

    return forward


def _fused_experts(experts: Any) -> Callable[..., Tensor] | None:
    """Through the products of packed experts, which never ask the host where tokens go."""
    if not hasattr(experts, "has_gate") or "forward" in vars(experts):  # else packed already
        return None
    first = experts.gate_up_proj if experts.has_gate else experts.up_proj
    up, down = (_by_rows(weight, experts.is_transposed) for weight in (first, experts.down_proj))
    return PackedExperts(experts, up, down, frees=False).forward


def _by_rows(weight: Tensor, is_transposed: bool) -> PackedWeight:
    """A transposed weight keeps its shape and values, and changes its order in memory."""
    rows = (weight.data.mT if is_transposed else weight.data).contiguous()
    weight.data = rows.mT if is_transposed else rows
    return PackedWeight("float", rows, rows.shape[2])
