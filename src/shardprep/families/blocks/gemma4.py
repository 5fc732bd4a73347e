"""Gemma 4's text model: two shapes of attention, shared keys, and embeddings for each layer."""

from dataclasses import dataclass

from shardprep.families.blocks.llama_like import (
    FULL,
    SANDWICH_NORMS,
    SLIDING,
    LlamaLike,
    Mlp,
    listed_kind,
)
from shardprep.families.blocks.mixture import ROUTER, experts, stored_as_held
from shardprep.families.blueprint import Attention, Blueprint
from shardprep.families.configs.config import Config, layer_size
from shardprep.geometry.axes import GroupSize, Heads, KeyValue, Query

_PER_LAYER = "it is narrow, and each layer's input is normed as a whole"


def gemma4_kind(config: Config, index: int) -> str:
    """transformers makes the last layer a full one, whatever the config says."""
    if index + 1 == config.size("num_hidden_layers"):
        return FULL
    if config.get("layer_types") is None:
        return SLIDING if (index + 1) % 6 else FULL
    return listed_kind(config, index)


def attention_shape(config: Config, index: int) -> tuple[Heads, int]:
    """The layer's heads and their size."""
    size, groups = config.size("head_dim"), config.size("num_key_value_heads")
    if "per_layer_config" in config.given:
        size = layer_size(config, index, "head_dim")
        groups = layer_size(config, index, "num_key_value_heads")
    elif gemma4_kind(config, index) == FULL:
        size = config.size("global_head_dim") if config.gives("global_head_dim") else 512
        if config.flag("attention_k_eq_v"):
            groups = config.size("num_global_key_value_heads", otherwise=groups)
    return config.heads(config.size("num_attention_heads"), groups), size


def reuses_keys(config: Config, index: int) -> bool:
    """The last layers attend to the keys and values of an earlier layer of their kind."""
    return index >= config.size("num_hidden_layers") - config.size("num_kv_shared_layers", least=0)


def has_mixture(config: Config) -> bool:
    return config.declares("enable_moe_block") and config.flag("enable_moe_block")


def per_layer_width(config: Config) -> int:
    """Of the embedding that each layer adds to its output. 0 if there is none."""
    key = "hidden_size_per_layer_input"
    return config.size(key, least=0) if config.declares(key) else 0


def _attention(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    module, hidden = f"{layer}.self_attn", config.size("hidden_size")
    (heads, size), bias = attention_shape(config, index), config.flag("attention_bias")
    reuses = reuses_keys(config, index)
    blueprint.attention(module, Attention(heads, size, cached_per_head=0 if reuses else 2 * size))
    blueprint.resize(module, num_key_value_groups=GroupSize(heads))
    blueprint.linear(f"{module}.q_proj", Query(heads, size), hidden, bias)
    blueprint.norm(f"{module}.q_norm", size)
    if reuses:  # released checkpoints store these all the same
        unused = ("k_proj", "v_proj", "k_norm", "v_norm")
        blueprint.unused += [f"layers.{index}.self_attn.{name}." for name in unused]
    else:
        keys_are_values = config.flag("attention_k_eq_v") and gemma4_kind(config, index) != SLIDING
        for name in "k" if keys_are_values else "kv":
            blueprint.linear(f"{module}.{name}_proj", KeyValue(heads, size), hidden, bias)
        blueprint.norm(f"{module}.k_norm", size)
    blueprint.linear(f"{module}.o_proj", hidden, Query(heads, size), bias)


def _feed_forward(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    hidden = config.size("hidden_size")
    is_double = config.flag("use_double_wide_mlp") and reuses_keys(config, index)
    Mlp().add(blueprint, config, f"{layer}.mlp", config.size("intermediate_size") << is_double)
    if has_mixture(config):
        _mixture(blueprint, config, layer)
    if width := per_layer_width(config):
        blueprint.activation(f"{layer}.act_fn", config.get("hidden_activation"))
        for name, shape in (("input_gate", (width, hidden)), ("projection", (hidden, width))):
            blueprint.linear(f"{layer}.per_layer_{name}", *shape)
            blueprint.why_copied(f"{layer}.per_layer_{name}", _PER_LAYER)
        blueprint.norm(f"{layer}.post_per_layer_input_norm", hidden)
    blueprint.tensor(f"{layer}.layer_scalar", 1)


def _mixture(blueprint: Blueprint, config: Config, layer: str) -> None:
    """It runs beside the MLP, and not in its place."""
    hidden, count = config.size("hidden_size"), config.size("num_experts")
    blueprint.tensor(f"{layer}.router.proj.weight", count, hidden)
    blueprint.tensor(f"{layer}.router.scale", hidden)
    blueprint.tensor(f"{layer}.router.per_expert_scale", count)
    blueprint.why_copied(f"{layer}.router", ROUTER)
    experts(blueprint, f"{layer}.experts", count, hidden, config.size("moe_intermediate_size"))
    stored_as_held(blueprint, f"{layer}.experts", count)
    blueprint.activation(f"{layer}.experts.act_fn", config.get("hidden_activation"))
    for when, number in (("post", 1), ("pre", 2), ("post", 2)):
        blueprint.norm(f"{layer}.{when}_feedforward_layernorm_{number}", hidden)


@dataclass(frozen=True)
class _Gemma4(LlamaLike):
    def __call__(self, blueprint: Blueprint, config: Config, body: str = "model") -> None:
        if width := per_layer_width(config):
            total = width * config.size("num_hidden_layers")
            projection = "per_layer_model_projection"
            vocabulary = config.size("vocab_size_per_layer_input")
            blueprint.embedding(f"{body}.embed_tokens_per_layer", vocabulary, total)
            blueprint.linear(f"{body}.{projection}", total, config.size("hidden_size"))
            blueprint.why_copied(f"{body}.{projection}", _PER_LAYER)
            blueprint.norm(f"{body}.per_layer_projection_norm", width)
        super().__call__(blueprint, config, body)  # last, as the head is tied to the last embedding


GEMMA4 = _Gemma4(_attention, _feed_forward, SANDWICH_NORMS)
