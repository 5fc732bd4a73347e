"""What a row of an engine's table says: how the engine holds one family."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardprep.base.errors import some_of
from shardprep.families.blueprint import Blueprint
from shardprep.geometry.cuts import Shape
from shardprep.layouts.layout import Contents

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
# transformers routes in this way whatever the config says. The engines go by the config.
DEEPSEEK_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
_ACTIVATION_WEIGHTS = r"\.act\w*\."


class Unproved(Exception):
    """Names what a model has that was never compared in the engine."""


class Scalar(NamedTuple):
    """A value that the engine's loader wants to find, though no checkpoint has it."""

    value: float
    shape: Shape = ()
    dtype: str | None = "F32"  # or the model's


@dataclass(frozen=True)
class Model:
    """Of several names for one tensor, the engines want the first in alphabetical order."""

    architecture: str
    built_as: str = ""  # another architecture that computes the same, for the engine to use
    tied_as: str | None = HEAD  # the key of a tied embedding; None if the engine never ties
    may_be_untied: bool = True
    renames: Mapping[str, str] = field(default_factory=dict)  # pattern -> text, after fusing
    transposed: str = ""  # a pattern for the weights whose last two axes it swaps
    whole: str = ""  # part of the name of an embedding that it does not cut
    tables: str = ""  # the same for another tensor that it pads and cuts like a vocabulary
    unproved: str = ""  # a pattern for tensors that the family may have and the engine has not
    needs: str = ""  # how the name of a tensor ends that the family may lack and the engine may not
    config: Mapping[str, Any] = field(default_factory=dict)  # what transformers takes for granted
    scalars: Callable[[Blueprint], Mapping[str, Scalar]] = lambda blueprint: {}  # by key
    repeats_heads: bool = True  # so that it allows a tp above the number of key/value heads
    exceeds_experts: bool = True  # whether it allows a tp above the number of experts
    quantized: bool = False  # whether it is proved with the kinds in quantized.py

    def check(self, contents: Contents) -> None:
        family, names = contents.config["model_type"], [item.name for item in contents.tensors]
        if contents.blueprint.task != "generation":
            raise Unproved("a model without a language-modelling head")
        if not (self.tied_as if contents.tied else self.may_be_untied):
            raise Unproved(f"{family} with {'a tied' if contents.tied else 'an untied'} head")
        unproved = re.compile("|".join(filter(None, (_ACTIVATION_WEIGHTS, self.unproved))))
        if odd := [i.name for i in contents.tensors if unproved.search(i.name) or 0 in i.shape]:
            raise Unproved(f"{family} with {some_of(odd)}")
        if not any(name.endswith(self.needs) for name in names):
            raise Unproved(f"{family} without {self.needs}")
