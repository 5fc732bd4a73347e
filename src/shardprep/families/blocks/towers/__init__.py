"""Vision towers and projectors. They are copied whole, and are described to be checked.

A tower's function takes a blueprint to fill, the whole config, the vision config and the text
model's hidden size. Names are bare. This file has what several have in common.
"""

from shardprep.families.blueprint import Blueprint
from shardprep.families.configs.config import Config

SIZES = ("hidden_size", "intermediate_size", "num_channels", "patch_size")


def patches(vision: Config) -> int:
    return (vision.size("image_size") // vision.size("patch_size")) ** 2


def norms(tower: Blueprint, layer: str, names: tuple[str, ...], size: int, bias: bool) -> None:
    for name in names:
        tower.norm(f"{layer}.{name}", size, bias)


def two_layer_mlp(
    tower: Blueprint, module: str, hidden: int, inner: int, names: tuple[str, str] = ("fc1", "fc2")
) -> None:
    tower.linear(f"{module}.{names[0]}", inner, hidden, bias=True)
    tower.linear(f"{module}.{names[1]}", hidden, inner, bias=True)


def gated_mlp(tower: Blueprint, module: str, hidden: int, inner: int, bias: bool = False) -> None:
    for name in ("gate_proj", "up_proj"):
        tower.linear(f"{module}.{name}", inner, hidden, bias)
    tower.linear(f"{module}.down_proj", hidden, inner, bias)
