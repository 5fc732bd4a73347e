"""The towers of Kimi K2.5 and Step 3.7, which transformers renames and reorders as it loads."""

from collections.abc import Mapping
from math import prod

from shardprep.families.blocks.towers import norms, patches, two_layer_mlp
from shardprep.families.blueprint import Blueprint
from shardprep.families.configs.config import Config, overriding
from shardprep.families.forms import InterleavedQkv, Renamed

# From the model's spelling to the checkpoint's, in order.
_KIMI = {
    "vision_tower.layers.": "vision_tower.encoder.blocks.",
    "vision_tower.final_layernorm.": "vision_tower.encoder.final_layernorm.",
    ".pos_emb.position_embeddings": ".pos_emb.weight",
    ".norm1.": ".norm0.",
    ".norm2.": ".norm1.",
    ".fc1.": ".fc0.",
    ".fc2.": ".fc1.",
    ".attn.proj.": ".wo.",
    ".attn.q_proj.": ".wqkv.",
    "mm_projector.in_proj.": "mm_projector.proj.0.",
    "mm_projector.out_proj.": "mm_projector.proj.2.",
}
_STEP = {
    ".embeddings.patch_embedding.": ".conv1.",
    ".embeddings.position_embedding.weight": ".positional_embedding",
    ".layers.": ".transformer.resblocks.",
    ".pre_layernorm.": ".ln_pre.",
    ".downsampler": ".vit_downsampler",
    ".lambda_1": ".ls_1.gamma",
    ".lambda_2": ".ls_2.gamma",
    ".fc1.": ".c_fc.",
    ".fc2.": ".c_proj.",
    ".self_attn.q_proj.": ".attn.in_proj_",
    ".self_attn.": ".attn.",
    ".layernorm_before.": ".ln_1.",
    ".layernorm_after.": ".ln_2.",
}


def _add_forms(tower: Blueprint, spellings: Mapping[str, str], hidden: int, size: int) -> None:
    """`size` is that of a head. The queries' name gives that of the fused tensor."""
    for name, weight in tower.weights.items():
        stored = name
        for ours, theirs in spellings.items():
            stored = stored.replace(ours, theirs)
        if ".q_proj." in name:
            key, value = (name.replace(".q_proj.", f".{other}_proj.") for other in "kv")
            shape = (3 * hidden, hidden)[: len(weight.axes)]
            tower.forms.append(InterleavedQkv(stored, (name, key, value), shape, size))
        elif stored != name and ".k_proj." not in name and ".v_proj." not in name:
            tower.forms.append(Renamed(stored, name))


def _head_size(vision: Config, hidden: int, key: str) -> int:
    if hidden % (2 * vision.size(key)):
        raise vision.wrong(key, f"such that the tower's width, {hidden}, is even in each head")
    return hidden // vision.size(key)


def kimi_tower(tower: Blueprint, config: Config, vision: Config, text_hidden: int) -> None:
    hidden, inner, patch = map(vision.size, ("hidden_size", "intermediate_size", "patch_size"))
    kernel = vision.items("merge_kernel_size") or []
    if len(kernel) != 2 or not all(type(side) is int and side > 0 for side in kernel):
        raise vision.wrong("merge_kernel_size", "two whole numbers from 1")
    merged, tower.prefix = hidden * prod(kernel), "mm_projector."
    tower.norm("pre_norm", config.size("projection_hidden_size"), bias=True)
    tower.linear("in_proj", merged, merged, bias=True)
    tower.linear("out_proj", text_hidden, merged, bias=True)
    tower.prefix, grid = "vision_tower.", map(vision.size, ("pos_emb_height", "pos_emb_width"))
    tower.tensor("patch_embed.proj.weight", hidden, 3, patch, patch)
    tower.tensor("patch_embed.proj.bias", hidden)
    tower.tensor("patch_embed.pos_emb.position_embeddings", *grid, hidden)
    for index in range(vision.size("num_hidden_layers")):
        layer = f"layers.{index}"
        norms(tower, layer, ("norm1", "norm2"), hidden, bias=True)
        for name in ("q_proj", "k_proj", "v_proj", "proj"):
            tower.linear(f"{layer}.attn.{name}", hidden, hidden, bias=True)
        two_layer_mlp(tower, f"{layer}.mlp", hidden, inner)
        tower.activation(f"{layer}.mlp.act", vision.get("hidden_act"))
    tower.norm("final_layernorm", hidden, bias=True)
    _add_forms(tower, _KIMI, hidden, _head_size(vision, hidden, "num_attention_heads"))


def step_tower(tower: Blueprint, config: Config, vision: Config, text_hidden: int) -> None:
    hidden, ratio = vision.size(overriding(vision, "width", "hidden_size")), vision.get("mlp_ratio")
    if type(ratio) not in (int, float) or not 1 <= hidden * ratio < 2**31:
        raise vision.wrong("mlp_ratio", "a positive number")
    channels, patch = vision.size("num_channels"), vision.size("patch_size")
    tower.linear("multi_modal_projector", text_hidden, 4 * hidden, config.flag("projector_bias"))
    tower.prefix = "vision_model."
    tower.tensor("embeddings.patch_embedding.weight", hidden, channels, patch, patch)
    tower.tensor("embeddings.position_embedding.weight", patches(vision), hidden)
    tower.norm("pre_layernorm", hidden, bias=True)
    for index in range(vision.size(overriding(vision, "layers", "num_hidden_layers"))):
        layer = f"layers.{index}"
        norms(tower, layer, ("layernorm_before", "layernorm_after"), hidden, bias=True)
        for name in ("q", "k", "v", "out"):
            tower.linear(f"{layer}.self_attn.{name}_proj", hidden, hidden, bias=True)
        two_layer_mlp(tower, f"{layer}.mlp", hidden, int(hidden * ratio))
        tower.activation(f"{layer}.mlp.activation_fn", vision.get("hidden_act"))
        for number in (1, 2):
            tower.tensor(f"{layer}.lambda_{number}", hidden)
    for number in (1, 2):
        tower.tensor(f"downsampler{number}.weight", 2 * number * hidden, number * hidden, 3, 3)
        tower.tensor(f"downsampler{number}.bias", 2 * number * hidden)
    heads = overriding(vision, "heads", "num_attention_heads")
    _add_forms(tower, _STEP, hidden, _head_size(vision, hidden, heads))
