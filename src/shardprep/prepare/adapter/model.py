"""The model that an adapter is changing, and the changes to its config that may take."""

from collections import defaultdict
from typing import Any

from shardprep import families
from shardprep.families.blueprint import Blueprint, Role
from shardprep.geometry.axes import shape_of
from shardprep.geometry.cuts import Shape
from shardprep.prepare.matching import same_values
from shardprep.tensors.lora import Sum
from shardprep.tensors.rows import reshaped, row_range
from shardprep.tensors.tensor import Tensor

_TIE = "tie_word_embeddings"


class BaseModel:
    def __init__(
        self, config: dict[str, Any], blueprint: Blueprint, tensors: dict[str, Tensor]
    ) -> None:
        self.config, self.blueprint, self.tensors = config, blueprint, tensors
        self._original, self._usual = dict(tensors), {blueprint.bare(n): n for n in tensors}
        self.stacks: dict[str, list[str]] = defaultdict(list)  # by bare name: the matrices in it
        # By a module's bare name and a dot: its parameters in transformers, in their order.
        self.parameters: dict[str, dict[str, None]] = defaultdict(dict)
        for name in tensors:
            weight = blueprint.weights.get(name)
            key = blueprint.bare(weight.stack.name if weight and weight.stack else name)
            if weight and weight.stack:
                self.stacks[key].append(name)
            module, dot, parameter = key.rpartition(".")
            self.parameters[module + dot][parameter] = None

    def find(self, key: str) -> str | None:
        return self._usual.get(self.blueprint.bare(key))

    def shape(self, name: str) -> Shape:
        weight = self.blueprint.weights.get(name)
        return shape_of(weight.axes) if weight else self.tensors[name].shape

    def matrices(self, key: str) -> tuple[Shape, dict[str, int]] | None:
        """A parameter's shape, and the tensors that hold it, each with its first row in it."""
        if name := self.find(key):
            return self.shape(name), {name: 0}
        if not (names := self.stacks.get(self.blueprint.bare(key))):
            return None
        (rows, columns), firsts = self.shape(names[0]), {}
        for name in names:
            stack = self.blueprint.weights[name].stack
            assert stack
            firsts[name] = stack.index_in_stack * rows
        assert stack
        return (stack.experts, rows * stack.length // stack.experts, columns), firsts

    def partners(self, name: str) -> list[str]:
        """The other names of a weight that the config ties."""
        source = self.blueprint.tied.get(name, name)
        group = [source, *(other for other, to in self.blueprint.tied.items() if to == source)]
        return [other for other in group if other != name]

    def were_one(self, first: str, second: str) -> bool:
        return same_values(self._original[first], self._original[second])

    def in_order(self) -> dict[str, Tensor]:
        return {name: self.tensors[name] for name in self.blueprint.weights} | self.tensors

    @property
    def vocabulary(self) -> int:
        return self.shape(self.blueprint.embedding_weight)[0]

    @property
    def tables(self) -> list[str]:
        """The weights with a row for each token."""
        heads = (module for module, role in self.blueprint.roles.items() if role is Role.HEAD)
        embedding = self.blueprint.embedding_weight
        return [embedding, *self.partners(embedding), *(f"{head}.weight" for head in heads)]

    def resize(self, vocabulary: int) -> None:
        """As `resize_token_embeddings` does. Tensors that grow are left short, to be replaced."""
        self.config, self.blueprint = _described(self.config, "vocab_size", vocabulary)
        shortened: dict[tuple[int, Shape], Tensor] = {}
        for name, tensor in list(self.tensors.items()):
            if (shape := self.shape(name)) < tensor.shape:
                rows = reshaped(row_range(tensor, 0, shape[0]), shape)
                self.tensors[name] = shortened.setdefault((id(tensor), shape), rows)

    def add_bias(self, key: str, near: Tensor) -> bool:
        """Switches on an option that gives the model this bias. Any others that it adds are 0."""
        _, text = families.configs_of(self.config)
        for option in (option for option in text.schema.fields if "bias" in option):
            if type(value := text.get(option)) is not bool:
                continue
            config = _with(self.config, option, not value)
            old, new = self.blueprint.weights, families.describe(config).weights
            added = {self.blueprint.bare(name): name for name in new if name not in old}
            only_biases = old.keys() < new.keys() and all(n.endswith(".bias") for n in added)
            if only_biases and self.blueprint.bare(key) in added:
                self.config, self.blueprint = _described(self.config, option, not value)
                self._usual |= added
                self.tensors |= {name: Sum(self.shape(name)[0], near) for name in added.values()}
                return True
        return False

    def untie_if_changed(self) -> None:
        """Other engines go by the config alone. T5 also reads that option as a scale."""
        blueprint, tensors = self.blueprint, self.tensors
        if not blueprint.tie_head or blueprint.auto_class == "AutoModelForSeq2SeqLM":
            return
        for head, source in blueprint.tied.items():
            is_changed = any(tensors[name] is not self._original[name] for name in (head, source))
            if is_changed and not same_values(tensors[head], tensors[source]):
                self.config, self.blueprint = _described(self.config | {_TIE: False}, _TIE, False)
                return


def _with(config: dict[str, Any], key: str, value: object) -> dict[str, Any]:
    """In the text model's config, and in the whole model's if that repeats it."""
    whole, text = families.configs_of(config)
    if text is whole:
        return config | {key: value}
    outer = {key: value} if key in config else {}
    return config | outer | {"text_config": config["text_config"] | {key: value}}


def _described(config: dict[str, Any], key: str, value: object) -> tuple[dict[str, Any], Blueprint]:
    config = _with(config, key, value)
    blueprint = families.describe(config)
    families.vet(blueprint, config)
    return config, blueprint
