"""Gemma 4's vision and audio towers. A model may have either, both or none."""

from shardprep.families.blocks.llama_like import SANDWICH_NORMS
from shardprep.families.blocks.towers import norms
from shardprep.families.blueprint import Blueprint
from shardprep.families.configs.config import Config
from shardprep.families.forms import Renamed

_AUDIO_WIDTHS = ("hidden_size", "output_proj_dims", "audio_samples_per_token")


def gemma4_towers(tower: Blueprint, config: Config, vision: Config, text_hidden: int) -> None:
    if config.get("vision_config") is not None:
        tower.linear("embed_vision.embedding_projection", text_hidden, vision.size("hidden_size"))
        _vision(tower, vision)
    if config.get("audio_config") is not None and (audio := config.part("audio_config")):
        tower.prefix = "embed_audio."
        tower.linear("embedding_projection", text_hidden, audio.size("output_proj_dims"))
        _audio(tower, audio)


def gemma4_embedders(tower: Blueprint, config: Config, vision: Config, text_hidden: int) -> None:
    """The unified models have no towers, and project patches and samples as they come."""
    if config.get("audio_config") is not None and (audio := config.part("audio_config")):
        other_names = [key for key in audio.given if key in _AUDIO_WIDTHS]  # of which the last wins
        width = audio.size(*other_names[-1:], "audio_embed_dim")
        tower.linear("embed_audio.embedding_projection", text_hidden, width)
    if config.get("vision_config") is None:
        return
    hidden, tower.prefix = vision.size("mm_embed_dim"), "embed_vision."
    patch = 3 * (vision.size("patch_size") * vision.size("pooling_kernel_size")) ** 2
    tower.linear("patch_dense", hidden, patch, bias=True)
    tower.tensor("pos_embedding", vision.size("mm_posemb_size"), 2, hidden)
    for name, size in (("patch_ln1", patch), ("patch_ln2", hidden), ("pos_norm", hidden)):
        tower.norm(name, size, bias=True)
    projected = vision.size("output_proj_dims")
    tower.linear("multimodal_embedder.embedding_projection", text_hidden, projected)
    for name in tower.weights:
        stored = name.replace("embed_vision.p", "vision_embedder.p")
        if (stored := stored.replace("multimodal_embedder.", "")) != name:
            tower.forms.append(Renamed(f"model.{stored}", f"model.{name}"))


def _clippable(tower: Blueprint, config: Config, module: str, outputs: int, inputs: int) -> None:
    tower.linear(f"{module}.linear", outputs, inputs)
    if config.flag("use_clipped_linears"):
        for bound in ("input_min", "input_max", "output_min", "output_max"):
            tower.tensor(f"{module}.{bound}")


def _vision(tower: Blueprint, vision: Config) -> None:
    hidden, inner, size = map(vision.size, ("hidden_size", "intermediate_size", "head_dim"))
    heads = vision.heads(vision.size("num_attention_heads"), vision.size("num_key_value_heads"))
    linears = {
        "self_attn.q_proj": (heads.query * size, hidden),
        "self_attn.k_proj": (heads.key_value * size, hidden),
        "self_attn.v_proj": (heads.key_value * size, hidden),
        "self_attn.o_proj": (hidden, heads.query * size),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    tower.prefix, positions = "vision_tower.", vision.size("position_embedding_size")
    tower.linear("patch_embedder.input_proj", hidden, 3 * vision.size("patch_size") ** 2)
    tower.tensor("patch_embedder.position_embedding_table", 2, positions, hidden)
    for index in range(vision.size("num_hidden_layers")):
        layer = f"encoder.layers.{index}"
        for name, shape in linears.items():
            _clippable(tower, vision, f"{layer}.{name}", *shape)
        norms(tower, layer, SANDWICH_NORMS, hidden, bias=False)
        norms(tower, f"{layer}.self_attn", ("q_norm", "k_norm"), size, bias=False)
        tower.activation(f"{layer}.mlp.act_fn", vision.get("hidden_activation"))
    for name in ("std_bias", "std_scale") if vision.flag("standardize") else ():
        tower.tensor(name, hidden)


def _audio(tower: Blueprint, audio: Config) -> None:
    hidden, channels = audio.size("hidden_size"), audio.items("subsampling_conv_channels") or []
    if len(channels) < 2 or not all(type(count) is int and count > 0 for count in channels):
        raise audio.wrong("subsampling_conv_channels", "two whole numbers from 1")
    tower.prefix = "audio_tower.subsample_conv_projection."
    for index, inputs in enumerate((1, channels[0])):
        tower.tensor(f"layer{index}.conv.weight", channels[index], inputs, 3, 3)
        tower.norm(f"layer{index}.norm", channels[index])
    tower.linear("input_proj_linear", hidden, channels[0] // 4 * channels[1])
    tower.prefix = "audio_tower."
    tower.linear("output_proj", audio.size("output_proj_dims"), hidden, bias=True)
    for index in range(audio.size("num_hidden_layers")):
        _conformer(tower, audio, f"layers.{index}")


def _conformer(tower: Blueprint, audio: Config, layer: str) -> None:
    hidden, heads = audio.size("hidden_size"), audio.size("num_attention_heads")
    attended = hidden - hidden % heads
    norms(tower, layer, ("norm_pre_attn", "norm_post_attn", "norm_out"), hidden, bias=False)
    for module in (f"{layer}.feed_forward1", f"{layer}.feed_forward2"):
        _clippable(tower, audio, f"{module}.ffw_layer_1", 4 * hidden, hidden)
        _clippable(tower, audio, f"{module}.ffw_layer_2", hidden, 4 * hidden)
        norms(tower, module, ("pre_layer_norm", "post_layer_norm"), hidden, bias=False)
        tower.activation(f"{module}.act_fn", audio.get("hidden_act"))
    module = f"{layer}.self_attn"
    for name in "qkv":
        _clippable(tower, audio, f"{module}.{name}_proj", attended, hidden)
    _clippable(tower, audio, f"{module}.post", hidden, hidden)
    tower.linear(f"{module}.relative_k_proj", attended, hidden)
    tower.tensor(f"{module}.per_dim_scale", hidden // heads)
    module = f"{layer}.lconv1d"
    _clippable(tower, audio, f"{module}.linear_start", 2 * hidden, hidden)
    _clippable(tower, audio, f"{module}.linear_end", hidden, hidden)
    tower.tensor(f"{module}.depthwise_conv1d.weight", hidden, 1, audio.size("conv_kernel_size"))
    norms(tower, module, ("pre_layer_norm", "conv_norm"), hidden, bias=False)
    tower.activation(f"{module}.act_fn", audio.get("hidden_act"))
