"""Linear attention by the gated delta rule."""

from shardprep.families.blocks.attention import GroupedAttention
from shardprep.families.blueprint import Attention, Blueprint
from shardprep.families.configs.config import OLD_LAYER_KINDS, Config
from shardprep.geometry.axes import KeyValue, Packed, Query


def hybrid_attention(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    """Qwen3.5: gated attention in some layers, a gated delta net in the others."""
    kinds = config.items("layer_types")
    if kinds is None:
        full = (index + 1) % config.size("full_attention_interval", otherwise=4) == 0
    elif index < len(kinds):
        full = OLD_LAYER_KINDS.get(str(kinds[index]), kinds[index]) == "full_attention"
    else:
        raise config.wrong("layer_types", "a list with an entry for each layer")
    if full:
        GroupedAttention(gated=True, has_qk_norm=True)(blueprint, config, layer, index)
        return
    module, hidden = f"{layer}.linear_attn", config.size("hidden_size")
    # Value heads share key heads just as query heads share key/value heads elsewhere.
    heads = config.heads(config.size("linear_num_value_heads"), config.size("linear_num_key_heads"))
    key_size, value_size = config.size("linear_key_head_dim"), config.size("linear_value_head_dim")
    key, value, per_head = KeyValue(heads, key_size), Query(heads, value_size), Query(heads, 1)
    qkv = Packed((key, key, value))
    blueprint.attention(module, Attention(heads, value_size, 0, is_linear=True))
    blueprint.resize(module, num_v_heads=per_head, num_k_heads=KeyValue(heads, 1))
    blueprint.resize(module, key_dim=key, value_dim=value, conv_dim=qkv)
    blueprint.resize(f"{module}.conv1d", in_channels=qkv, out_channels=qkv, groups=qkv)
    blueprint.linear(f"{module}.in_proj_qkv", qkv, hidden)
    blueprint.linear(f"{module}.in_proj_z", value, hidden)
    blueprint.linear(f"{module}.out_proj", hidden, value)
    blueprint.tensor(f"{module}.in_proj_a.weight", per_head, hidden)
    blueprint.tensor(f"{module}.in_proj_b.weight", per_head, hidden)
    kernel = config.size("linear_conv_kernel_dim")
    blueprint.tensor(f"{module}.conv1d.weight", qkv, 1, kernel)
    blueprint.tensor(f"{module}.A_log", per_head)
    blueprint.tensor(f"{module}.dt_bias", per_head)
    blueprint.norm(f"{module}.norm", value_size)
