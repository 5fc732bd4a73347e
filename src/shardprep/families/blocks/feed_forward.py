"""The MLPs of Llama-like models, which are cut along their intermediate axis."""

from dataclasses import dataclass

from shardprep.families.blocks.attention import Switch, is_on
from shardprep.families.blueprint import Blueprint
from shardprep.families.configs.config import Config
from shardprep.geometry.axes import Even, Packed


@dataclass(frozen=True)
class Mlp:
    up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"
    bias: Switch = False
    fused: bool = False  # one projection holds the gate, then the up half
    activation: str = "act_fn"
    # The config names it with the first of these keys that it declares.
    activation_keys: tuple[str, ...] = ("hidden_act", "hidden_activation")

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
                if bias:
                    blueprint.tensor(f"{module}.{name}.bias", 0)
            blueprint.tensor(f"{module}.{self.down}.weight", hidden, 0)
            if bias:
                blueprint.tensor(f"{module}.{self.down}.bias", hidden)
        if key := next(filter(config.declares, self.activation_keys), None):
            blueprint.activation(f"{module}.{self.activation}", config.get(key))


FUSED_MLP = Mlp(up=("gate_up_proj",), fused=True, activation="activation_fn")
