"""Linear attention by the gated delta rule. Value heads share key heads as query heads would."""

from typing import NamedTuple

from shardprep.families.blocks.attention import NORM_ACROSS_HEADS, heads_of
from shardprep.families.blocks.convolution import depthwise
from shardprep.families.blocks.latent import LatentAttention
from shardprep.families.blocks.llama_like import FULL, LINEAR, ByKind
from shardprep.families.blueprint import Attention, Blueprint
from shardprep.families.configs.config import Config
from shardprep.families.forms import Fused, Renamed, Separate
from shardprep.geometry.axes import ByGroup, Heads, KeyValue, Packed, Query, shape_of

_GATES = ("forget_gate.f", "g")
_LOW_RANK = "it makes a narrow input that every head reads"


class _Net(NamedTuple):
    key: KeyValue
    value: Query
    per_head: Query

    @property
    def qkv(self) -> Packed:
        return Packed((self.key, self.key, self.value))


def _net(blueprint: Blueprint, module: str, heads: Heads, key_size: int, value_size: int) -> _Net:
    blueprint.attention(module, Attention(heads, value_size, 0, is_linear=True))
    return _Net(KeyValue(heads, key_size), Query(heads, value_size), Query(heads, 1))


def _gated_net(blueprint: Blueprint, config: Config, module: str, *sizes: int) -> _Net:
    """`sizes` are the counts of value heads and key heads, then the key's and the value's width."""
    keys = ("num_value_heads", "num_key_heads", "key_head_dim", "value_head_dim")
    sizes = sizes or tuple(config.size(f"linear_{key}") for key in keys)
    net = _net(blueprint, module, config.heads(*sizes[:2]), *sizes[2:])
    blueprint.resize(module, num_v_heads=net.per_head, num_k_heads=KeyValue(net.key.heads, 1))
    blueprint.resize(module, key_dim=net.key, value_dim=net.value, conv_dim=net.qkv)
    return net


def _decay(blueprint: Blueprint, config: Config, module: str, net: _Net, norm: str) -> None:
    depthwise(blueprint, f"{module}.conv1d", net.qkv, config.size("linear_conv_kernel_dim"))
    blueprint.tensor(f"{module}.A_log", net.per_head)
    blueprint.tensor(f"{module}.dt_bias", net.per_head)
    blueprint.norm(f"{module}.{norm}", net.value.width)


def _three_projections(
    blueprint: Blueprint, module: str, net: _Net, hidden: int, kernel: int
) -> None:
    """Such checkpoints have a convolution for each, where the model has one for all."""
    for name, axis in zip("qkv", net.qkv.segments, strict=True):
        blueprint.linear(f"{module}.{name}_proj", axis, hidden)
    blueprint.linear(f"{module}.o_proj", hidden, net.value)
    blueprint.tensor(f"{module}.b_proj.weight", net.per_head, hidden)
    stored = tuple(blueprint.name(f"{module}.{name}_conv1d.weight") for name in "qkv")
    shapes = tuple((axis.size, 1, kernel) for axis in net.qkv.segments)
    blueprint.forms.append(Separate(stored, blueprint.name(f"{module}.conv1d.weight"), shapes))


def qwen3_5_net(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    module, hidden = f"{layer}.linear_attn", config.size("hidden_size")
    net = _gated_net(blueprint, config, module)
    blueprint.linear(f"{module}.in_proj_qkv", net.qkv, hidden)
    blueprint.linear(f"{module}.in_proj_z", net.value, hidden)
    blueprint.linear(f"{module}.out_proj", hidden, net.value)
    blueprint.tensor(f"{module}.in_proj_a.weight", net.per_head, hidden)
    blueprint.tensor(f"{module}.in_proj_b.weight", net.per_head, hidden)
    _decay(blueprint, config, module, net, "norm")


def lara_net(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    qwen3_5_net(blueprint, config, layer, index)
    stem = blueprint.name(f"{layer}.linear_attn.in_proj")
    names = tuple(f"{stem}_{part}.weight" for part in ("qkv", "z", "b", "a"))
    shapes = tuple(shape_of(blueprint.weights[name].axes) for name in names)
    blueprint.forms.append(Fused(f"{stem}.weight", names, shapes))


def qwen3_next_net(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    module, hidden = f"{layer}.linear_attn", config.size("hidden_size")
    net = _gated_net(blueprint, config, module)
    qkvz = ByGroup(net.key.heads, 2 * net.key.width, net.value.width, runs=2)
    blueprint.linear(f"{module}.in_proj_qkvz", qkvz, hidden)
    blueprint.linear(f"{module}.out_proj", hidden, net.value)
    blueprint.tensor(f"{module}.in_proj_ba.weight", ByGroup(net.key.heads, 0, 1, runs=2), hidden)
    _decay(blueprint, config, module, net, "norm")


def qwen_kind(config: Config, index: int) -> str:
    return LINEAR if (index + 1) % config.size("full_attention_interval", otherwise=4) else FULL


def _olmo_linear_layer(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    module, hidden = f"{layer}.linear_attn", config.size("hidden_size")
    usual = config.size("num_attention_heads")
    values, keys = (
        config.size(f"linear_num_{of}_heads", otherwise=usual) for of in ("value", "key")
    )
    if not (key_size := config.size("linear_key_head_dim", otherwise=int(0.75 * hidden / keys))):
        raise config.missing("linear_key_head_dim")
    value_size = config.size("linear_value_head_dim", otherwise=2 * key_size)
    net = _gated_net(blueprint, config, module, values, keys, key_size, value_size)
    _three_projections(blueprint, module, net, hidden, config.size("linear_conv_kernel_dim"))
    blueprint.linear(f"{module}.g_proj", net.value, hidden)
    blueprint.tensor(f"{module}.a_proj.weight", net.per_head, hidden)
    _decay(blueprint, config, module, net, "o_norm")
    blueprint.norm(f"{layer}.input_layernorm", hidden)


def _olmo_full_layer(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    NORM_ACROSS_HEADS(blueprint, config, layer, index)
    blueprint.norm(f"{layer}.post_feedforward_layernorm", config.size("hidden_size"))


def olmo_kind(config: Config, index: int) -> str:
    depth = config.size("num_hidden_layers")
    return FULL if index % 4 == 3 or index + 1 == depth < 4 else LINEAR


OLMO_LAYERS = ByKind({LINEAR: _olmo_linear_layer, FULL: _olmo_full_layer}, olmo_kind)


def _channelwise_net(
    blueprint: Blueprint, module: str, hidden: int, count: int, size: int, kernel: int
) -> _Net:
    """Kimi's delta attention, in which each channel of a key decays at its own rate."""
    net = _net(blueprint, module, Heads(count, count), size, size)
    for owner in (module, f"{module}.forget_gate"):
        blueprint.resize(owner, num_heads=net.per_head, qkv_dim=net.value)
    _three_projections(blueprint, module, net, hidden, kernel)
    depthwise(blueprint, f"{module}.conv1d", net.qkv, kernel)
    blueprint.tensor(f"{module}.forget_gate.dt_bias", net.value)
    blueprint.norm(f"{module}.o_norm", size)
    return net


def kimi_net(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    module, hidden = f"{layer}.self_attn", config.size("hidden_size")
    sizes = (
        _kimi_size(config, "num_heads", "linear_num_heads"),
        size := _kimi_size(config, "head_dim", "linear_head_dim"),
        _kimi_size(config, "short_conv_kernel_size", "linear_conv_kernel_dim"),
    )
    net = _channelwise_net(blueprint, module, hidden, *sizes)
    blueprint.tensor(f"{module}.forget_gate.A_log", 1, 1, net.per_head, 1)
    for gate in _GATES:
        blueprint.linear(f"{module}.{gate}_a_proj", size, hidden)
        blueprint.why_copied(f"{module}.{gate}_a_proj", _LOW_RANK)
        blueprint.linear(f"{module}.{gate}_b_proj", net.value, size)


def _kimi_settings(config: Config) -> dict[str, object]:
    if not isinstance(settings := config.get("linear_attn_config", {}), dict):
        raise config.wrong("linear_attn_config", "an object")
    return settings


def _kimi_size(config: Config, inner_key: str, key: str) -> int:
    size = _kimi_settings(config).get(inner_key, config.size(key))
    if type(size) is not int or size < 1:
        raise config.wrong("linear_attn_config", f"given a whole number from 1 as its {inner_key}")
    return size


def kimi_kind(config: Config, index: int) -> str:
    settings, keys = _kimi_settings(config), {LINEAR: "kda_layers", FULL: "full_attn_layers"}
    if not settings.keys() >= set(keys.values()):
        return FULL if index and index % 4 == 0 else LINEAR
    for kind, key in keys.items():
        if isinstance(numbers := settings[key], list) and index + 1 in numbers:
            return kind
    raise config.wrong("linear_attn_config", "given each layer in kda_layers or full_attn_layers")


def bailing_net(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    module, hidden = f"{layer}.self_attn", config.size("hidden_size")
    sizes = map(config.size, ("num_attention_heads", "head_dim", "short_conv_kernel_size"))
    net = _channelwise_net(blueprint, module, hidden, *sizes)
    blueprint.tensor(f"{module}.forget_gate.A_log", net.per_head)
    for gate in _GATES:
        blueprint.linear(f"{module}.{gate}_proj", net.value, hidden)


def bailing_attention(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    module, hidden = f"{layer}.self_attn", config.size("hidden_size")
    LatentAttention().add(blueprint, config, module)
    blueprint.tensor(f"{module}.g_proj.weight", Query(heads_of(config), 1), hidden)
    for kind in ("weight", "bias"):
        names = (blueprint.name(f"{module}.{name}.{kind}") for name in ("dense", "o_proj"))
        blueprint.forms.append(Renamed(*names))


def bailing_kind(config: Config, index: int) -> str:
    return LINEAR if (index + 1) % config.size("layer_group_size") else FULL
