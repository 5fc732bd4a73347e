"""A block that differs with the kind of layer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from shardprep.families.blocks.llama_like import Block
from shardprep.families.blueprint import Blueprint
from shardprep.families.configs.config import OLD_LAYER_KINDS, Config

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

KindOf = Callable[[Config, int], str]  # takes a layer's index


@dataclass(frozen=True)
class ByKind:
    blocks: Mapping[str, Block]
    unlisted: KindOf | None = None  # where the config has no layer_types

    def __call__(self, blueprint: Blueprint, config: Config, layer: str, index: int) -> None:
        if self.unlisted and config.get("layer_types") is None:
            kind = self.unlisted(config, index)
        else:
            kind = listed_kind(config, index)
        if kind not in self.blocks:
            raise config.wrong("layer_types", f"a list of {' or '.join(self.blocks)}")
        self.blocks[kind](blueprint, config, layer, index)


def listed_kind(config: Config, index: int) -> str:
    kinds = config.items("layer_types") or ()
    if index >= len(kinds):
        raise config.wrong("layer_types", "a list with an entry for each layer")
    return OLD_LAYER_KINDS.get(str(kinds[index]), str(kinds[index]))


def repeating(*kinds: str) -> KindOf:
    return lambda _, index: kinds[index % len(kinds)]
