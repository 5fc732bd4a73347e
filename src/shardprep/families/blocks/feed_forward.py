"""The MLPs and mixtures of Llama-like models. Every one is cut along its intermediate axis."""

from dataclasses import dataclass

from shardprep.families.blocks.attention import Switch, is_on
from shardprep.families.blueprint import Blueprint, Role, Stack, Weight
from shardprep.families.configs.config import Config
from shardprep.geometry.axes import Even, Packed


@dataclass(frozen=True)
class Mlp:
    up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"
    bias: Switch = False
    fused: bool = False  # one projection holds the gate, then the up half
    activation: str = "act_fn"

    def __call__(self, blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
        self.add(blueprint, config, f"{layer}.mlp", config.size("intermediate_size"))

    def add(self, blueprint: Blueprint, config: Config, module: str, width: int) -> None:
        hidden, inner, bias = config.size("hidden_size"), Even(width), is_on(self.bias, config)
        if width:
            for name in self.up:
                outputs = Packed((inner, inner)) if self.fused else inner
                blueprint.linear(f"{module}.{name}", outputs, hidden, bias)
            blueprint.linear(f"{module}.{self.down}", hidden, inner, bias)
        else:  # where there is no shared expert, transformers builds one with no channels
            for name in self.up:
                blueprint.tensor(f"{module}.{name}.weight", 0, hidden)
            blueprint.tensor(f"{module}.{self.down}.weight", hidden, 0)
        key = "hidden_act" if config.declares("hidden_act") else "hidden_activation"
        blueprint.activation(f"{module}.{self.activation}", config.get(key))


FUSED_MLP = Mlp(up=("gate_up_proj",), fused=True, activation="activation_fn")
_LLAMA4_MLP = Mlp(activation="activation_fn")


def _routed_experts(
    blueprint: Blueprint,
    config: Config,
    module: str,
    count: int,
    width: int,
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> None:
    """One set of matrices per expert on disk, which transformers stacks into two tensors."""
    hidden = config.size("hidden_size")
    blueprint.tensor(f"{module}.gate.weight", count, hidden)
    module += ".experts"
    blueprint.role(module, Role.EXPERTS)
    up, down = (Even(width), hidden), (hidden, Even(width))
    up_stack, down_stack = (
        f"{blueprint.prefix}{module}.{n}" for n in ("gate_up_proj", "down_proj")
    )
    for expert in range(count):
        for half in (0, 1):
            place = Stack(up_stack, 2 * expert + half, 2 * count, count)
            blueprint.add(f"{module}.{expert}.{names[half]}.weight", Weight(up, stack=place))
        place = Stack(down_stack, expert, count, count)
        blueprint.add(f"{module}.{expert}.{names[2]}.weight", Weight(down, stack=place))
    blueprint.activation(f"{module}.act_fn", config.get("hidden_act"))


def mixtral_mixture(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    count, width = config.size("num_local_experts"), config.size("intermediate_size")
    _routed_experts(
        blueprint, config, f"{layer}.block_sparse_moe", count, width, ("w1", "w3", "w2")
    )


@dataclass(frozen=True)
class QwenMixture:
    shared_expert: bool
    dense_layers: bool = True  # whether the config can give a layer a plain MLP

    def __call__(self, blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
        module, hidden = f"{layer}.mlp", config.size("hidden_size")
        count = config.size("num_experts", least=0 if self.dense_layers else 1)
        if self.dense_layers and (
            not count
            or (index + 1) % config.size("decoder_sparse_step", otherwise=1)
            or index in (config.items("mlp_only_layers") or ())
        ):
            Mlp()(blueprint, config, layer, index)
            return
        _routed_experts(blueprint, config, module, count, config.size("moe_intermediate_size"))
        if self.shared_expert:
            width = config.size("shared_expert_intermediate_size", least=0)
            Mlp().add(blueprint, config, f"{module}.shared_expert", width)
            blueprint.tensor(f"{module}.shared_expert_gate.weight", 1, hidden)


def deepseek_mixture(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    if index < config.size("first_k_dense_replace", least=0):
        Mlp()(blueprint, config, layer, index)
        return
    module, width = f"{layer}.mlp", config.size("moe_intermediate_size")
    count = config.size("n_routed_experts")
    _routed_experts(blueprint, config, module, count, width)
    blueprint.tensor(f"{module}.gate.e_score_correction_bias", count)
    shared = config.size("n_shared_experts", otherwise=1, least=0)
    Mlp().add(blueprint, config, f"{module}.shared_experts", width * shared)


def gpt_oss_mixture(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    module, hidden = f"{layer}.mlp", config.size("hidden_size")
    count, width = config.size("num_local_experts"), config.size("intermediate_size")
    interleaved = Even(width, 2)  # gate, up, gate, up, ...
    blueprint.tensor(f"{module}.router.weight", count, hidden)
    blueprint.tensor(f"{module}.router.bias", count)
    blueprint.role(f"{module}.experts", Role.EXPERTS)
    blueprint.tensor(f"{module}.experts.gate_up_proj", count, hidden, interleaved)
    blueprint.tensor(f"{module}.experts.gate_up_proj_bias", count, interleaved)
    blueprint.tensor(f"{module}.experts.down_proj", count, Even(width), hidden)
    blueprint.add(f"{module}.experts.down_proj_bias", Weight((count, hidden), added_once=True))


def llama4_mixture(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    module, hidden = f"{layer}.feed_forward", config.size("hidden_size")
    listed, step = config.items("moe_layers"), config.size("interleave_moe_layer_step", otherwise=1)
    if (index + 1) % step if listed is None else index not in listed:
        _LLAMA4_MLP.add(blueprint, config, module, config.size("intermediate_size_mlp"))
        return
    count, inner = config.size("num_local_experts"), Even(config.size("intermediate_size"))
    blueprint.tensor(f"{module}.router.weight", count, hidden)
    blueprint.role(f"{module}.experts", Role.EXPERTS)
    blueprint.tensor(f"{module}.experts.gate_up_proj", count, hidden, Packed((inner, inner)))
    blueprint.tensor(f"{module}.experts.down_proj", count, inner, hidden)
    blueprint.activation(f"{module}.experts.act_fn", config.get("hidden_act"))
    _LLAMA4_MLP.add(blueprint, config, f"{module}.shared_expert", inner.count)
