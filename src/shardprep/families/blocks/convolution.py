"""Short convolutions over time. Each channel has its own filter, so they are cut by channels."""

from dataclasses import dataclass

from shardprep.families.blocks.attention import QK_NORM, GroupedAttention, heads_of
from shardprep.families.blocks.llama_like import FULL, SLIDING, LlamaLike, Mlp
from shardprep.families.blocks.mixture import NUMBERED, Mixture, first
from shardprep.families.blueprint import Attention, Blueprint
from shardprep.families.configs.config import Config, overriding
from shardprep.geometry.axes import Axis, Even, Heads, Packed, Query

CONV = "conv"
LFM_MLP = Mlp(("w1", "w3"), "w2", activation_keys=())
LFM2_ATTENTION = GroupedAttention(
    False, False, "out_proj", has_qk_norm=True, qk_norm_names=("q_layernorm", "k_layernorm")
)


@dataclass(frozen=True)
class Lfm2(LlamaLike):
    norms: tuple[str, ...] = ("operator_norm", "ffn_norm")
    final_norm: str = "embedding_norm"

    def __call__(self, blueprint: Blueprint, config: Config, body: str = "model") -> None:
        if not blueprint.prefix and config.gives("tie_embedding"):
            blueprint.tie_head = config.flag("tie_embedding")
        super().__call__(blueprint, config, body)


def depthwise(
    blueprint: Blueprint, module: str, channels: Axis, kernel: int, bias: bool = False
) -> None:
    blueprint.resize(module, in_channels=channels, out_channels=channels, groups=channels)
    blueprint.tensor(f"{module}.weight", channels, 1, kernel)
    if bias:
        blueprint.tensor(f"{module}.bias", channels)


def independent_channels(blueprint: Blueprint, module: str, count: int) -> Even:
    """Of a mixer that has no heads."""
    blueprint.attention(module, Attention(Heads(count, count), 1, 0, is_linear=True))
    return Even(count)


def gated_convolution(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    module, hidden, bias = f"{layer}.conv", config.size("hidden_size"), config.flag("conv_bias")
    channels = independent_channels(blueprint, module, hidden)
    blueprint.linear(f"{module}.in_proj", Packed((channels,) * 3), hidden, bias)
    depthwise(blueprint, f"{module}.conv", channels, config.size("conv_L_cache"), bias)
    blueprint.linear(f"{module}.out_proj", hidden, channels, bias)


def lfm2_kind(config: Config, index: int) -> str:
    listed = config.items("full_attn_idxs")
    return FULL if listed is None or index in listed else CONV


def lfm2_mlp(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    width = config.size(overriding(config, "block_ff_dim", "intermediate_size"))
    if config.flag("block_auto_adjust_ff_dim"):
        factor, grain = config.get("block_ffn_dim_multiplier"), config.size("block_multiple_of")
        if type(factor) not in (int, float) or not 0 < factor < 2**20:
            raise config.wrong("block_ffn_dim_multiplier", "a positive number")
        width = grain * -(-int(factor * int(2 * width / 3)) // grain)
    LFM_MLP.add(blueprint, config, f"{layer}.feed_forward", width)


def lfm3_kind(config: Config, index: int) -> str:
    return FULL if index % 4 == 2 else SLIDING if index and index % 4 == 0 else CONV


def lfm3_attention(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    QK_NORM(blueprint, config, layer, index)
    if config.flag("use_attention_gate"):
        per_head, hidden = Query(heads_of(config), 1), config.size("hidden_size")
        blueprint.tensor(f"{layer}.self_attn.g_proj.weight", per_head, hidden)


def lfm3_mlp(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    LFM_MLP.add(blueprint, config, f"{layer}.feed_forward", config.size("intermediate_size"))


def lfm2_mixture(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    bias = "expert_bias" if config.flag("use_expert_bias") else ""
    is_dense = first(key="num_dense_layers")
    mixture = Mixture(is_dense, None, bias, module="feed_forward", names=NUMBERED, mlp=LFM_MLP)
    mixture(blueprint, config, layer, index)
