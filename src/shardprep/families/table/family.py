"""What a row of the table says."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from shardprep.families.blueprint import Blueprint
from shardprep.families.configs.config import Config
from shardprep.families.configs.rotary import Rotary
from shardprep.families.configs.rules import check_layers, check_routing, layers_are_alike

Checks = tuple[Callable[[Config], None], ...]


@dataclass(frozen=True)
class Family:
    describe: Callable[[Blueprint, Config], None]
    # By target dtype: a pattern for the tensors that transformers refuses to round to it.
    never_rounded: Mapping[str, str] = field(default_factory=dict)
    checks: Checks = ()  # beyond those in rules.py
    rotary: Rotary = Rotary()  # noqa: RUF009 (frozen)
    returns_tuples: bool = False  # whether it runs with return_dict off
    token_head: str = "score"  # the module that its token classifier adds
    unused: tuple[str, ...] = ()  # as in `Blueprint`
    aliases: Mapping[str, str] = field(default_factory=dict)  # as in `Aliases`
    context_key: str = "max_position_embeddings"  # with no such key, the context has no limit
    layer_checks: Checks = (layers_are_alike, check_layers, check_routing)


def in_float32(pattern: str) -> dict[str, str]:
    """For `never_rounded`: tensors that are rounded to neither half precision."""
    return dict.fromkeys(("F16", "BF16"), pattern)


ROUTER_IN_FLOAT32 = in_float32(r"\.gate\.weight$|e_score_correction_bias$")
