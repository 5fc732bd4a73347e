"""MiniMax-01's lightning attention: linear, with a fixed rate of decay for each head."""

from shardprep.families.blocks.attention import head_size_of
from shardprep.families.blueprint import Attention, Blueprint, Role
from shardprep.families.configs.config import Config
from shardprep.families.forms import Decays
from shardprep.geometry.axes import Heads, Query


def lightning_attention(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    module, hidden = f"{layer}.self_attn", config.size("hidden_size")
    count, block = config.size("num_attention_heads"), config.size("block_size")
    heads, size = Heads(count, count), head_size_of(config)
    mixed, per_head = Query(heads, size), Query(heads, 1)
    blueprint.attention(module, Attention(heads, size, 0, is_linear=True))
    blueprint.resize(module, num_attention_heads=per_head)
    blueprint.linear(f"{module}.qkv_proj", Query(heads, 3 * size), hidden)
    blueprint.linear(f"{module}.output_gate", mixed, hidden)
    blueprint.linear(f"{module}.out_proj", hidden, mixed)
    blueprint.activation(f"{module}.act_fn", config.get("hidden_act"))
    blueprint.tensor(f"{module}.norm.weight", mixed)
    blueprint.role(f"{module}.norm", Role.NORM_ACROSS_HEADS)
    blueprint.tensor(f"{module}.slope_rate", per_head, 1, 1)
    for name in ("query_decay", "key_decay"):
        blueprint.tensor(f"{module}.{name}", per_head, block, 1)
    blueprint.tensor(f"{module}.diagonal_decay", 1, per_head, block, block)
    depth = index / (config.size("num_hidden_layers") - 1 + 1e-5)
    blueprint.forms.append(Decays(blueprint.name(module), count, block, depth))
