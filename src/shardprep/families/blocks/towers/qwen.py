"""The towers of Qwen2-VL and its successors."""

from shardprep.families.blocks.towers import gated_mlp, norms, two_layer_mlp
from shardprep.families.blueprint import Blueprint
from shardprep.families.configs.config import Config


def _blocks(tower: Blueprint, vision: Config, hidden: int, norm_bias: bool) -> list[str]:
    """Everything up to the mergers but the MLPs, whose names it returns."""
    if hidden % (heads := vision.size("num_heads")):
        raise vision.wrong("num_heads", f"a divisor of the tower's width, {hidden}, not {heads}")
    channels, frames, patch = map(vision.size, ("in_channels", "temporal_patch_size", "patch_size"))
    tower.prefix = "visual."
    tower.tensor("patch_embed.proj.weight", hidden, channels, frames, patch, patch)
    for index in range(depth := vision.size("depth")):
        norms(tower, f"blocks.{index}", ("norm1", "norm2"), hidden, norm_bias)
        tower.linear(f"blocks.{index}.attn.qkv", 3 * hidden, hidden, bias=True)
        tower.linear(f"blocks.{index}.attn.proj", hidden, hidden, bias=True)
    return [f"blocks.{index}.mlp" for index in range(depth)]


def _merged(vision: Config, hidden: int) -> int:
    return int(hidden * vision.size("spatial_merge_size") ** 2)


def _merger(tower: Blueprint, first: str, second: str, merged: int, outputs: int) -> None:
    tower.linear(first, merged, merged, bias=True)
    tower.linear(second, outputs, merged, bias=True)


def qwen2_tower(tower: Blueprint, config: Config, vision: Config, text_hidden: int) -> None:
    hidden, outputs = vision.size("embed_dim"), vision.size("hidden_size")
    for mlp in _blocks(tower, vision, hidden, norm_bias=True):
        two_layer_mlp(tower, mlp, hidden, hidden * vision.size("mlp_ratio"))
        tower.activation(f"{mlp}.act", vision.get("hidden_act"))
    tower.norm("merger.ln_q", hidden, bias=True)
    _merger(tower, "merger.mlp.0", "merger.mlp.2", _merged(vision, hidden), outputs)


def qwen2_5_tower(tower: Blueprint, config: Config, vision: Config, text_hidden: int) -> None:
    hidden, outputs = vision.size("hidden_size"), vision.size("out_hidden_size")
    for mlp in _blocks(tower, vision, hidden, norm_bias=False):
        gated_mlp(tower, mlp, hidden, vision.size("intermediate_size"), bias=True)
        tower.activation(f"{mlp}.act_fn", vision.get("hidden_act"))
    tower.norm("merger.ln_q", hidden)
    _merger(tower, "merger.mlp.0", "merger.mlp.2", _merged(vision, hidden), outputs)


def qwen3_tower(tower: Blueprint, config: Config, vision: Config, text_hidden: int) -> None:
    hidden, inner, outputs = map(
        vision.size, ("hidden_size", "intermediate_size", "out_hidden_size")
    )
    for mlp in _blocks(tower, vision, hidden, norm_bias=True):
        two_layer_mlp(tower, mlp, hidden, inner, ("linear_fc1", "linear_fc2"))
        tower.activation(f"{mlp}.act_fn", vision.get("hidden_act"))
    tower.tensor("patch_embed.proj.bias", hidden)
    tower.tensor("pos_embed.weight", vision.size("num_position_embeddings"), hidden)
    merged, key = _merged(vision, hidden), "deepstack_visual_indexes"  # Qwen3.5 has none
    taps = range(len(vision.items(key) or ()) if vision.declares(key) else 0)
    mergers = {"merger": hidden} | {f"deepstack_merger_list.{tap}": merged for tap in taps}
    for module, normed in mergers.items():
        tower.norm(f"{module}.norm", normed, bias=True)
        _merger(tower, f"{module}.linear_fc1", f"{module}.linear_fc2", merged, outputs)
