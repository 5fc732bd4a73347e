"""Vision towers and projectors. They are copied whole, and are described only to be checked."""

from shardprep.families.blueprint import Blueprint
from shardprep.families.configs.config import Config
from shardprep.families.configs.quirks import heads_divide_hidden_size

# Each function takes the whole config, the vision config and the text model's hidden size.
_SIZES = ("hidden_size", "intermediate_size", "num_channels", "patch_size")


def _patches(vision: Config) -> int:
    return (vision.size("image_size") // vision.size("patch_size")) ** 2


def gemma3_tower(tower: Blueprint, config: Config, vision: Config, text_hidden: int) -> None:
    hidden, inner, channels, patch = map(vision.size, _SIZES)

    heads_divide_hidden_size(vision)

    def mlp(module: str) -> None:
        tower.linear(f"{module}.fc1", inner, hidden, bias=True)
        tower.linear(f"{module}.fc2", hidden, inner, bias=True)
        tower.activation(f"{module}.activation_fn", vision.get("hidden_act"))

    tower.tensor("multi_modal_projector.mm_input_projection_weight", hidden, text_hidden)
    tower.norm("multi_modal_projector.mm_soft_emb_norm", hidden)
    tower.prefix = "vision_tower."
    tower.tensor("embeddings.patch_embedding.weight", hidden, channels, patch, patch)
    tower.tensor("embeddings.patch_embedding.bias", hidden)
    tower.tensor("embeddings.position_embedding.weight", _patches(vision), hidden)
    for index in range(vision.size("num_hidden_layers")):
        layer = f"encoder.layers.{index}"
        for name in ("layer_norm1", "layer_norm2"):
            tower.norm(f"{layer}.{name}", hidden, bias=True)
        for name in ("q", "k", "v", "out"):
            tower.linear(f"{layer}.self_attn.{name}_proj", hidden, hidden, bias=True)
        mlp(f"{layer}.mlp")
    tower.norm("post_layernorm", hidden, bias=True)
    if vision.flag("vision_use_head"):
        tower.tensor("head.probe", 1, 1, hidden)
        tower.tensor("head.attention.in_proj_weight", 3 * hidden, hidden)
        tower.tensor("head.attention.in_proj_bias", 3 * hidden)
        tower.linear("head.attention.out_proj", hidden, hidden, bias=True)
        tower.norm("head.layernorm", hidden, bias=True)
        mlp("head.mlp")


def mistral3_tower(tower: Blueprint, config: Config, vision: Config, text_hidden: int) -> None:
    hidden, inner, channels, patch = map(vision.size, _SIZES)
    layers, bias = config.get("vision_feature_layer"), config.flag("multimodal_projector_bias")
    tower.prefix = "multi_modal_projector."
    tower.norm("norm", hidden)
    merged = hidden * config.size("spatial_merge_size") ** 2
    tower.linear("patch_merger.merging_layer", hidden, merged)
    features = hidden * (len(layers) if isinstance(layers, list) else 1)
    tower.linear("linear_1", text_hidden, features, bias)
    tower.activation("act", config.get("projector_hidden_act"))
    tower.linear("linear_2", text_hidden, text_hidden, bias)
    tower.prefix = "vision_tower."
    tower.tensor("patch_conv.weight", hidden, channels, patch, patch)
    tower.norm("ln_pre", hidden)
    for index in range(vision.size("num_hidden_layers")):
        layer = f"transformer.layers.{index}"
        for name in ("attention_norm", "ffn_norm"):
            tower.norm(f"{layer}.{name}", hidden)
        for name in "qkvo":
            tower.linear(f"{layer}.attention.{name}_proj", hidden, hidden)
        for name in ("gate_proj", "up_proj"):
            tower.linear(f"{layer}.feed_forward.{name}", inner, hidden)
        tower.linear(f"{layer}.feed_forward.down_proj", hidden, inner)
        tower.activation(f"{layer}.feed_forward.act_fn", vision.get("hidden_act"))


def llama4_tower(tower: Blueprint, config: Config, vision: Config, text_hidden: int) -> None:
    hidden, inner, channels, patch = map(vision.size, _SIZES)
    tower.linear("multi_modal_projector.linear_1", text_hidden, vision.size("vision_output_dim"))
    tower.prefix = "vision_model."
    tower.tensor("class_embedding", hidden)
    tower.tensor("positional_embedding_vlm", _patches(vision) + 1, hidden)
    tower.linear("patch_embedding.linear", hidden, channels * patch * patch)
    for name in ("layernorm_pre", "layernorm_post"):
        tower.norm(name, hidden, bias=True)
    attended = hidden - hidden % vision.size("num_attention_heads")
    for index in range(vision.size("num_hidden_layers")):
        layer = f"model.layers.{index}"
        for name in ("input_layernorm", "post_attention_layernorm"):
            tower.norm(f"{layer}.{name}", hidden, bias=True)
        for name in "qkv":
            tower.linear(f"{layer}.self_attn.{name}_proj", attended, hidden, bias=True)
        tower.linear(f"{layer}.self_attn.o_proj", hidden, attended, bias=True)
        tower.linear(f"{layer}.mlp.fc1", inner, hidden, bias=True)
        tower.linear(f"{layer}.mlp.fc2", hidden, inner, bias=True)
    projected = vision.size("projector_output_dim")
    tower.linear("vision_adapter.mlp.fc1", vision.size("projector_input_dim"), inner)
    tower.linear("vision_adapter.mlp.fc2", projected, projected)


def qwen_tower(tower: Blueprint, config: Config, vision: Config, text_hidden: int) -> None:
    hidden, inner, patch = map(vision.size, ("hidden_size", "intermediate_size", "patch_size"))
    channels, frames = vision.size("in_channels"), vision.size("temporal_patch_size")
    tower.prefix = "visual."
    tower.tensor("patch_embed.proj.weight", hidden, channels, frames, patch, patch)
    tower.tensor("patch_embed.proj.bias", hidden)
    tower.tensor("pos_embed.weight", vision.size("num_position_embeddings"), hidden)
    for index in range(vision.size("depth")):
        block = f"blocks.{index}"
        for name in ("norm1", "norm2"):
            tower.norm(f"{block}.{name}", hidden, bias=True)
        tower.linear(f"{block}.attn.qkv", 3 * hidden, hidden, bias=True)
        tower.linear(f"{block}.attn.proj", hidden, hidden, bias=True)
        tower.linear(f"{block}.mlp.linear_fc1", inner, hidden, bias=True)
        tower.linear(f"{block}.mlp.linear_fc2", hidden, inner, bias=True)
        tower.activation(f"{block}.mlp.act_fn", vision.get("hidden_act"))
    merged = hidden * vision.size("spatial_merge_size") ** 2
    tower.norm("merger.norm", hidden, bias=True)
    tower.linear("merger.linear_fc1", merged, merged, bias=True)
    tower.linear("merger.linear_fc2", vision.size("out_hidden_size"), merged, bias=True)
