"""The towers of Llama 3.2 and Llama 4."""

from shardprep.families.blocks.towers import SIZES, norms, patches, two_layer_mlp
from shardprep.families.blueprint import Blueprint
from shardprep.families.configs.config import Config

_NORMS = ("input_layernorm", "post_attention_layernorm")
_GLOBAL = "global_transformer"
_USUAL_RATIOS = [[1, 1], [1, 2], [1, 3], [1, 4], [2, 1], [2, 2], [3, 1], [4, 1]]


def _layer(tower: Blueprint, vision: Config, layer: str, attention_bias: bool) -> None:
    hidden = vision.size("hidden_size")
    attended = hidden - hidden % vision.size("num_attention_heads")
    norms(tower, layer, _NORMS, hidden, bias=True)
    for name in "qkv":
        tower.linear(f"{layer}.self_attn.{name}_proj", attended, hidden, attention_bias)
    tower.linear(f"{layer}.self_attn.o_proj", hidden, attended, attention_bias)
    two_layer_mlp(tower, f"{layer}.mlp", hidden, vision.size("intermediate_size"))


def _start(tower: Blueprint, hidden: int) -> None:
    tower.prefix = "vision_model."
    tower.tensor("class_embedding", hidden)
    for name in ("layernorm_pre", "layernorm_post"):
        tower.norm(name, hidden, bias=True)


def llama4_tower(tower: Blueprint, config: Config, vision: Config, text_hidden: int) -> None:
    hidden, inner, channels, patch = map(vision.size, SIZES)
    tower.linear("multi_modal_projector.linear_1", text_hidden, vision.size("vision_output_dim"))
    _start(tower, hidden)
    tower.tensor("positional_embedding_vlm", patches(vision) + 1, hidden)
    tower.linear("patch_embedding.linear", hidden, channels * patch * patch)
    for index in range(vision.size("num_hidden_layers")):
        _layer(tower, vision, f"model.layers.{index}", attention_bias=True)
    projected = vision.size("projector_output_dim")
    tower.linear("vision_adapter.mlp.fc1", vision.size("projector_input_dim"), inner)
    tower.linear("vision_adapter.mlp.fc2", projected, projected)


def mllama_tower(tower: Blueprint, config: Config, vision: Config, text_hidden: int) -> None:
    hidden, _, channels, patch = map(vision.size, SIZES)
    ratios, tiles = vision.items("supported_aspect_ratios"), vision.size("max_num_tiles")
    if ratios in (None, _USUAL_RATIOS) and tiles != 4:
        raise vision.wrong("max_num_tiles", "4, with these aspect ratios")
    layouts, positions = len(_USUAL_RATIOS if ratios is None else ratios) + 1, patches(vision) + 1
    tower.linear("multi_modal_projector", text_hidden, vision.size("vision_output_dim"), bias=True)
    _start(tower, hidden)
    tower.tensor("patch_embedding.weight", hidden, channels, patch, patch)
    table = "gated_positional_embedding"
    tower.tensor(f"{table}.gate", 1)
    tower.tensor(f"{table}.embedding", positions, hidden)
    tower.tensor(f"{table}.tile_embedding.weight", layouts, tiles * positions * hidden)
    for when in ("pre", "post"):
        tower.tensor(f"{when}_tile_positional_embedding.gate", 1)
        tower.tensor(f"{when}_tile_positional_embedding.embedding.weight", layouts, tiles * hidden)
    for stack, key in (("transformer", "num_hidden_layers"), (_GLOBAL, "num_global_layers")):
        for index in range(vision.size(key)):
            _layer(tower, vision, layer := f"{stack}.layers.{index}", attention_bias=False)
            tower.activation(f"{layer}.mlp.activation_fn", vision.get("hidden_act"))
            for gate in ("gate_attn", "gate_ffn") if stack == _GLOBAL else ():
                tower.tensor(f"{layer}.{gate}", 1)
