"""State-space mixers. Mamba-2's heads share B and C in groups, as query heads share keys."""

from typing import NamedTuple

from shardprep.families.blocks.attention import NO_BIAS, GroupedAttention
from shardprep.families.blocks.convolution import depthwise, independent_channels
from shardprep.families.blocks.llama_like import Mlp
from shardprep.families.blueprint import Attention, Blueprint, Role
from shardprep.families.configs.config import Config
from shardprep.geometry.axes import Heads, KeyValue, Packed, Query


class Mamba2(NamedTuple):
    heads: Heads
    head_size: int
    state_size: int
    kernel: int
    convolution_bias: bool
    input_bias: bool
    output_bias: bool
    has_norm: bool = True

    def add(self, blueprint: Blueprint, module: str, hidden: int) -> None:
        heads, per_head = self.heads, Query(self.heads, 1)
        inner, state = Query(heads, self.head_size), KeyValue(heads, self.state_size)
        convolved = Packed((inner, state, state))  # x, B and C
        blueprint.attention(module, Attention(heads, self.head_size, 0, is_linear=True))
        blueprint.role(module, Role.MAMBA)
        blueprint.resize(module, num_heads=per_head, n_groups=KeyValue(heads, 1))
        blueprint.resize(module, intermediate_size=inner, conv_dim=convolved)
        projected = Packed((inner, *convolved.segments, per_head))  # the gate first, the step last
        blueprint.linear(f"{module}.in_proj", projected, hidden, self.input_bias)
        depthwise(blueprint, f"{module}.conv1d", convolved, self.kernel, self.convolution_bias)
        for name in ("dt_bias", "A_log", "D"):
            blueprint.tensor(f"{module}.{name}", per_head)
        if self.has_norm:
            blueprint.tensor(f"{module}.norm.weight", inner)
        blueprint.linear(f"{module}.out_proj", hidden, inner, self.output_bias)


def mamba_heads(config: Config, heads_key: str, groups_key: str) -> Heads:
    count, groups = config.size(heads_key), config.size(groups_key)
    if count % groups:
        raise config.wrong(groups_key, f"a divisor of the {count} Mamba heads")
    return Heads(count, groups)


def _as_in_bamba(config: Config, width: int) -> Mamba2:
    heads, bias = mamba_heads(config, "mamba_n_heads", "mamba_n_groups"), "mamba_proj_bias"
    if width % heads.query:
        raise config.wrong("mamba_n_heads", f"a divisor of the {width} Mamba channels")
    if config.get("mamba_d_head") not in ("auto", size := width // heads.query):
        raise config.wrong("mamba_d_head", f"auto or {size}")
    state, kernel = config.size("mamba_d_state"), config.size("mamba_d_conv")
    return Mamba2(heads, size, state, kernel, *map(config.flag, ("mamba_conv_bias", bias, bias)))


def _expanded(config: Config) -> int:
    return config.size("mamba_expand") * config.size("hidden_size")


def mamba2(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    mixer = _as_in_bamba(config, _expanded(config))
    mixer.add(blueprint, f"{layer}.mamba", config.size("hidden_size"))


def bamba_mixer(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    attends = index in (config.items("attn_layer_indices") or ())
    (GroupedAttention() if attends else mamba2)(blueprint, config, layer, index)


def falcon_h1_mixers(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    """Every layer has both, side by side."""
    GroupedAttention()(blueprint, config, layer, index)
    mixer = _as_in_bamba(config, config.size("mamba_d_ssm", otherwise=0) or _expanded(config))
    output_bias, has_norm = config.flag("projectors_bias"), config.flag("mamba_rms_norm")
    mixer = mixer._replace(output_bias=output_bias, has_norm=has_norm)
    mixer.add(blueprint, f"{layer}.mamba", config.size("hidden_size"))


def bamba_mlp(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    width = config.size("intermediate_size")
    Mlp(bias="mlp_bias").add(blueprint, config, f"{layer}.feed_forward", width)


def _is_in_turn(config: Config, kind: str, index: int) -> bool:
    period, key = config.size(f"{kind}_layer_period"), f"{kind}_layer_offset"
    if (offset := config.size(key, least=-(2**31))) >= period:
        raise config.wrong(key, f"less than its period, {period}")
    return index % period == offset


def jamba_is_dense(config: Config, index: int) -> bool:
    return not _is_in_turn(config, "expert", index) or config.size("num_experts", least=0) < 2


def jamba_mixer(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    """The first Mamba: all channels make the step, B and C together, which costs one more sum."""
    if _is_in_turn(config, "attn", index):
        NO_BIAS(blueprint, config, layer, index)
        return
    module, hidden = f"{layer}.mamba", config.size("hidden_size")
    channels = independent_channels(blueprint, module, _expanded(config))
    state, bias = config.size("mamba_d_state"), config.flag("mamba_proj_bias")
    is_auto = config.get("mamba_dt_rank") == "auto"
    step = -(-hidden // 16) if is_auto else config.size("mamba_dt_rank")
    blueprint.linear(f"{module}.in_proj", Packed((channels, channels)), hidden, bias)
    kernel, conv_bias = config.size("mamba_d_conv"), config.flag("mamba_conv_bias")
    depthwise(blueprint, f"{module}.conv1d", channels, kernel, conv_bias)
    blueprint.linear(f"{module}.x_proj", step + 2 * state, channels)
    for name, size in (("dt", step), ("b", state), ("c", state)):
        blueprint.norm(f"{module}.{name}_layernorm", size)
    # The mixer multiplies by this weight itself, so it can't be quantized.
    blueprint.tensor(f"{module}.dt_proj.weight", channels, step)
    blueprint.tensor(f"{module}.dt_proj.bias", channels)
    blueprint.tensor(f"{module}.A_log", channels, state)
    blueprint.tensor(f"{module}.D", channels)
    blueprint.linear(f"{module}.out_proj", hidden, channels, bias)
