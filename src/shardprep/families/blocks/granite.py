"""Granite's mixtures, whose gate and up projections are fused, in experts and shared MLP alike."""

from dataclasses import dataclass

from shardprep.families.blocks.llama_like import Block, Mlp
from shardprep.families.blocks.mixture import DOWN, GATE_UP, ROUTER, experts, stored_stack
from shardprep.families.blueprint import Blueprint
from shardprep.families.configs.config import Config

GRANITE_ALIASES = {".router.layer.": ".router."}
_SHARED = Mlp(("input_linear",), "output_linear", fused=True, activation="activation")


def granite_mixture(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    module, hidden = f"{layer}.block_sparse_moe", config.size("hidden_size")
    count, stacks = config.size("num_local_experts"), f"{module}.experts"
    blueprint.tensor(f"{module}.router.layer.weight", count, hidden)
    blueprint.why_copied(f"{module}.router", ROUTER)
    experts(blueprint, stacks, count, hidden, config.size("intermediate_size"))
    blueprint.activation(f"{stacks}.act_fn", config.get("hidden_act"))
    stored_stack(blueprint, f"{module}.input_linear.weight", stacks, count, GATE_UP)
    stored_stack(blueprint, f"{module}.output_linear.weight", stacks, count, DOWN)


def granite_shared_mlp(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    width = config.size("shared_intermediate_size", least=0)
    _SHARED.add(blueprint, config, f"{layer}.shared_mlp", width)


@dataclass(frozen=True)
class WithSharedMlp:
    """Which a width of 0 leaves out."""

    mixture: Block

    def __call__(self, blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
        self.mixture(blueprint, config, layer, index)
        if config.size("shared_intermediate_size", least=0):
            granite_shared_mlp(blueprint, config, layer, index)


def granite_4_mixture(blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
    """Its dense models are those with no experts."""
    if config.size("num_local_experts", least=0):
        granite_mixture(blueprint, config, layer, index)
    granite_shared_mlp(blueprint, config, layer, index)
