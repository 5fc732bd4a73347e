"""The attention blocks of Llama-like models."""

from dataclasses import dataclass
from typing import Literal

from shardprep.families.blueprint import Attention, Blueprint, Role
from shardprep.families.configs.config import Config
from shardprep.geometry.axes import GroupSize, Heads, KeyValue, Packed, Query

Switch = bool | str  # fixed for the family, or the config key that decides


def is_on(switch: Switch, config: Config) -> bool:
    return switch if isinstance(switch, bool) else config.flag(switch)


@dataclass(frozen=True)
class GroupedAttention:
    """Multi-head, grouped-query or multi-query attention."""

    qkv_bias: Switch = "attention_bias"
    output_bias: Switch = "attention_bias"
    output: str = "o_proj"
    fused: bool = False  # one qkv_proj: all queries, then keys, then values
    gated: bool = False  # each query head is followed by its output gate
    sinks: bool = False
    # The shape of the norms on queries and keys: [head size], [heads, head size] or flat.
    qk_norm: Literal["shared", "per head", "across heads", "layernorm"] = "shared"
    has_qk_norm: Switch = False

    def __call__(self, blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
        module, hidden = f"{layer}.self_attn", config.size("hidden_size")
        count = config.size("num_attention_heads")
        heads = config.heads(count, config.size("num_key_value_heads", otherwise=count))
        size = config.size("head_dim", otherwise=hidden // count)
        if not size:
            raise config.wrong("hidden_size", f"at least the {count} attention heads")
        query, key_value = Query(heads, size), KeyValue(heads, size)
        blueprint.attention(module, Attention(heads, size, cached_per_head=2 * size))
        blueprint.resize(module, num_key_value_groups=GroupSize(heads))
        bias = is_on(self.qkv_bias, config)
        if self.fused:
            in_config = {"config.num_attention_heads": Query(heads, 1)}
            blueprint.resize(module, num_key_value_heads=KeyValue(heads, 1), **in_config)
            blueprint.linear(
                f"{module}.qkv_proj", Packed((query, key_value, key_value)), hidden, bias
            )
        else:
            blueprint.linear(
                f"{module}.q_proj", Query(heads, size * (1 + self.gated)), hidden, bias
            )
            blueprint.linear(f"{module}.k_proj", key_value, hidden, bias)
            blueprint.linear(f"{module}.v_proj", key_value, hidden, bias)
        blueprint.linear(f"{module}.{self.output}", hidden, query, is_on(self.output_bias, config))
        if self.sinks:
            blueprint.tensor(f"{module}.sinks", Query(heads, 1))
        if is_on(self.has_qk_norm, config):
            self._norm(blueprint, f"{module}.q", Query, heads, size)
            self._norm(blueprint, f"{module}.k", KeyValue, heads, size)

    def _norm(
        self, blueprint: Blueprint, stem: str, axis: type[Query | KeyValue], heads: Heads, size: int
    ) -> None:
        if self.qk_norm == "shared":
            blueprint.norm(f"{stem}_norm", size)
        elif self.qk_norm == "layernorm":
            blueprint.norm(f"{stem}_layernorm", size, bias=True)
        elif self.qk_norm == "per head":
            blueprint.tensor(f"{stem}_norm.weight", axis(heads, 1), size)
        else:
            blueprint.tensor(f"{stem}_norm.weight", axis(heads, size))
            blueprint.role(f"{stem}_norm", Role.NORM_ACROSS_HEADS)


def latent_attention(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    """DeepSeek: every rank computes the small latents, and expands them for its own heads."""
    module, hidden = f"{layer}.self_attn", config.size("hidden_size")
    count, bias = config.size("num_attention_heads"), config.flag("attention_bias")
    heads = Heads(count, count)
    plain, rotary = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
    value, latent = config.size("v_head_dim"), config.size("kv_lora_rank")
    blueprint.attention(module, Attention(heads, value, 0, cached_on_every_rank=latent + rotary))
    blueprint.resize(module, num_heads=Query(heads, 1))
    if query_latent := config.size("q_lora_rank", otherwise=0):
        blueprint.linear(f"{module}.q_a_proj", query_latent, hidden, bias)
        blueprint.norm(f"{module}.q_a_layernorm", query_latent)
        blueprint.linear(f"{module}.q_b_proj", Query(heads, plain + rotary), query_latent)
    else:
        blueprint.linear(f"{module}.q_proj", Query(heads, plain + rotary), hidden)
    blueprint.linear(f"{module}.kv_a_proj_with_mqa", latent + rotary, hidden, bias)
    blueprint.norm(f"{module}.kv_a_layernorm", latent)
    blueprint.linear(f"{module}.kv_b_proj", Query(heads, plain + value), latent)
    blueprint.linear(f"{module}.o_proj", hidden, Query(heads, value), bias)
