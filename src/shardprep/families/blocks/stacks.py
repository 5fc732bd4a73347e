"""Experts that transformers loads only from stacks, so that `merge` must write them as such."""

from dataclasses import dataclass

from shardprep.families.blocks.mixture import Mixture
from shardprep.families.blueprint import Blueprint
from shardprep.families.configs.config import Config
from shardprep.families.forms import Stacked
from shardprep.geometry.axes import shape_of

GATE_UP, DOWN = ("gate_proj", "up_proj"), ("down_proj",)


def stored_stack(
    blueprint: Blueprint,
    stored: str,
    module: str,
    count: int,
    matrices: tuple[str, ...],
    may_be_transposed: bool = False,
) -> None:
    """`stored` holds these `matrices` of each of the experts that `module` was given."""
    names = [f"{module}.{expert}.{name}.weight" for expert in range(count) for name in matrices]
    names = list(map(blueprint.name, names))
    rows, columns = shape_of(blueprint.weights[names[0]].axes)
    shape = (count, len(matrices) * rows, columns)
    blueprint.forms.append(Stacked(blueprint.name(stored), tuple(names), shape, may_be_transposed))


def stored_as_held(
    blueprint: Blueprint, module: str, count: int, may_be_transposed: bool = False
) -> None:
    for name, matrices in (("gate_up_proj", GATE_UP), ("down_proj", DOWN)):
        stored_stack(blueprint, f"{module}.{name}", module, count, matrices, may_be_transposed)


@dataclass(frozen=True)
class StackedMixture(Mixture):
    may_be_transposed: bool = False  # as Qwen3-VL's are released, and not as they are saved

    def __call__(self, blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
        super().__call__(blueprint, config, layer, index)
        if blueprint.name(module := f"{layer}.{self.module}.experts") in blueprint.roles:
            count = config.size(*config.expert_keys)
            stored_as_held(blueprint, module, count, self.may_be_transposed)
