"""What vLLM and SGLang make of one model. They cut it into equal shares, whatever ours are."""

import re
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

from shardprep.encodings.encoding import Encoding, target_of
from shardprep.encodings.stacks import is_routed
from shardprep.families import configs_of
from shardprep.families.blueprint import Blueprint, Role
from shardprep.families.configs.schema import known
from shardprep.families.tasks import architecture_of
from shardprep.geometry.axes import Axes, Even, Heads, shape_of
from shardprep.launch.eight_bits import weight_objection
from shardprep.launch.engines import ENGINES, Parallelism, ServingEngine
from shardprep.layouts.engines.sharded_state import VOCABULARY_GRAIN
from shardprep.layouts.engines.shares import Divisibility, equal_axes, is_vocabulary
from shardprep.shards.side_files import MODULES

_NUMBERED = re.compile(r"(.*?)\.(\d+)\.")
_PADDED_EXPERTS = ("gpt_oss",)  # both engines fill each rank's share up to whole groups
_TOWER_HEADS = ("num_attention_heads", "num_heads", "attention_heads", "vt_num_attention_heads")
_TOWER_WIDTHS = ("intermediate_size", "vt_intermediate_size")


class ServedModel:
    def __init__(
        self,
        config: Mapping[str, Any],
        blueprint: Blueprint,
        encodings: Mapping[str, Encoding],  # those that reach the engine
        has_file: Callable[[str], bool],
    ) -> None:
        whole, text = configs_of(config)
        self.architecture = architecture_of(whole)
        self.pools = blueprint.task != "generation" or has_file(MODULES)
        self.needs_own_code = (has_file("tiktoken.model") and not has_file("tokenizer.json")) or (
            "auto_map" in config and config.get("model_type") not in known("model_types")
        )
        found = {e: e.has_stages(self.architecture, bool(blueprint.tied)) for e in ENGINES}
        # Layers that read another's keys and values can't be parted from it.
        can_part = not text.given.get("num_kv_shared_layers")
        # Those that have a class for it, each with whether that runs in stages.
        self.engines = {e: staged and can_part for e, staged in found.items() if staged is not None}

        self.largest_tp, self.experts = blueprint.largest_tp, _expert_count(blueprint)
        routed_targets = (
            (name, target_of(name, weight))
            for name, weight in blueprint.weights.items()
            if is_routed(blueprint, name)
        )
        # Whether an engine may keep them as the codes of `--quantize`.
        self.experts_pack = not any(weight_objection(*one) for one in islice(routed_targets, 1))
        numbered = {one.groups() for one in map(_NUMBERED.match, blueprint.weights) if one}
        self._stacks = {stack for stack, _ in numbered}
        self.layers = 1 + max((int(number) for _, number in numbered), default=0)
        tokens = shape_of(blueprint.weights[blueprint.embedding_weight].axes)[0]
        self.padded_vocabulary = tokens + -tokens % VOCABULARY_GRAIN
        routed, others = _kinds(blueprint, encodings, config["model_type"] in _PADDED_EXPERTS)
        others |= {(Even(width),) for width in _of_towers(config, _TOWER_WIDTHS)}
        heads = [attention.heads for attention in blueprint.attentions.values()]
        heads += [Heads(count, count) for count in _of_towers(config, _TOWER_HEADS)]
        self._routed = Divisibility(routed, most_experts=self.experts)
        self._others = Divisibility(others, heads)
        # A layer that keeps a state repeats its groups on several ranks only if it has just one.
        states = (one.heads for one in blueprint.attentions.values() if one.is_linear)
        self._states = Divisibility((), (h for h in states if h.key_value > 1), repeats_heads=False)

    def layer_of(self, name: str) -> int | None:
        """None for a tensor or module outside the text model's layers."""
        found = _NUMBERED.match(name)
        return int(found[2]) if found and found[1] in self._stacks else None

    def objection(self, tp: int) -> str | None:
        """Why the engines refuse this tp, even with whole experts."""
        if cause := self._others.objection(tp) or self._states.objection(tp):
            return cause
        if self.padded_vocabulary % tp:
            return f"it does not divide the padded vocabulary, {self.padded_vocabulary}"
        return self._routed.objection(tp) if self.experts % tp else None

    def accepted(self, most: int) -> list[int]:
        return [tp for tp in range(1, min(most, self.largest_tp) + 1) if not self.objection(tp)]

    def parallelism(self, tp: int, stages: int = 1, nodes: int = 1) -> Parallelism:
        """Experts are whole only where they can't be cut."""
        return Parallelism(tp, stages, bool(self._routed.objection(tp)), nodes)

    def on(self, gpus: int, engine: ServingEngine) -> Parallelism:
        """On all of so many GPUs of one node if it can be, since fewer may not hold the model."""
        accepted = self.accepted(gpus)
        tp = max(tp for tp in accepted if gpus % tp == 0)
        if self.engines[engine] and gpus // tp <= self.layers:
            return self.parallelism(tp, gpus // tp)
        return self.parallelism(accepted[-1])


def experts_module(blueprint: Blueprint, name: str) -> str:
    """The module of routed experts that holds this tensor, if one does."""
    while name and blueprint.roles.get(name) is not Role.EXPERTS:
        name = name.rpartition(".")[0]
    return name


def _expert_count(blueprint: Blueprint) -> int:
    for name, weight in blueprint.weights.items():
        if len(weight.axes) == 3 and experts_module(blueprint, name):
            return shape_of(weight.axes)[0]
        if weight.stack:
            return weight.stack.experts
    return 0


def _kinds(
    blueprint: Blueprint, encodings: Mapping[str, Encoding], pads_experts: bool
) -> tuple[set[Axes], set[Axes]]:
    """The axes of the routed experts' tensors, and of all the others but the vocabulary's."""
    routed, others = set[Axes](), set[Axes]()
    for axes, encoding, is_expert in {
        (weight.axes, encodings.get(name), bool(weight.stack or experts_module(blueprint, name)))
        for name, weight in blueprint.weights.items()
        if not is_vocabulary(blueprint, name)
    }:
        members = encoding.members if encoding and not (is_expert and pads_experts) else ()
        own = [axes, *(member.follow(axes) for member in members)]
        (routed if is_expert else others).update(equal_axes("", one) for one in own)
    return routed, others


def _of_towers(config: Mapping[str, Any], keys: tuple[str, ...]) -> list[int]:
    """Shards copy a vision tower to every rank, but the engines cut it."""
    tower = config.get("vision_config")
    values = map(tower.get, keys) if isinstance(tower, dict) else ()
    return [value for value in values if type(value) is int and value > 0]
