"""The codes of `--quantize` as compressed-tensors' W8A16, for the layers that can hold them.

The engine asks about each layer as it builds it. A layer that takes codes is marked with the names
of its weights, and only those reach the engine packed. So a name that fits no layer stays a float.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch

from shardprep.base.errors import ShardprepError, some_of
from shardprep.base.messages import say
from shardprep.encodings.decoding import Encoded
from shardprep.encodings.encoding import Target
from shardprep.launch.eight_bits import weight_objection

Weights = Iterator[tuple[str, torch.Tensor]]
_MARK = "shardprep_codes"
_NUMBER = re.compile(r"\.\d+\.")
_SIGN = -128  # compressed-tensors adds 128 to each int8 code, which flips this bit


def settings(quantize: str) -> dict[str, Any]:
    """A `quantization_config` that leaves the activations alone."""
    kind, form = ("int", "pack-quantized") if quantize == "int8" else ("float", "float-quantized")
    weights = {"num_bits": 8, "type": kind, "strategy": "channel", "symmetric": True}
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"all": group}}


class PackedLayers:
    """For one model, while it is built. `coded` is by published name."""

    def __init__(self, coded: Mapping[str, Encoded], quantize: str) -> None:
        self.quantize = quantize
        self._objections = {name: weight_objection(name, _target(t)) for name, t in coded.items()}
        self._names = {name: name for name in coded}  # the engine's -> the published
        self._reasons: dict[str, str | None] = {}  # by weight: why it is floats, if it is

    def rename(self, rename: Callable[[dict[str, str]], dict[str, str]]) -> None:
        self._names = rename(self._names)
        vars(self).pop("_modules", None)

    @cached_property
    def _modules(self) -> dict[str, list[str]]:
        """The weights of each linear, and of each layer's routed experts."""
        modules = defaultdict(list)
        for name, published in self._names.items():
            modules[_module_of(name.removesuffix(".weight"))].append(published)
        return dict(modules)

    def takes(
        self, layer: Any, prefix: str, fused: Mapping[str, Sequence[str]], misfit: str | None
    ) -> bool:
        """Whether the layer is to hold codes. `misfit` is why its kernel could not."""
        parent, _, own = (prefix := _module_of(prefix)).rpartition(".")
        parts = [own] if prefix in self._modules else fused.get(own, [own])
        members = [self._modules.get(f"{parent}.{part}", []) for part in parts]
        names = [name for member in members for name in member]
        reasons = [self._objections[name] for name in names]
        reasons += [None if all(members) else "it fuses them with floats", misfit]
        reason = next(filter(None, reasons), None)
        self._reasons |= dict.fromkeys(names, reason)
        if names and not reason:
            setattr(layer, _MARK, dict.fromkeys(names, self.quantize))
        return bool(names) and not reason

    def report(self, engine: str) -> None:
        """Of the layers in this stage."""
        here, left = set(map(_layer_of, self._reasons)), defaultdict(list)
        for name, own in self._objections.items():
            reason = own or self._reasons.get(name, "it builds no 8-bit layer by their names")
            if reason and (not here or _layer_of(name) in here):
                left[reason].append(name)
        for reason, names in left.items():
            say_floats(engine, f"{some_of(names)} of these {self.quantize} shards", reason)


def say_floats(engine: str, what: str, reason: str) -> None:
    say(f"Note: {engine} holds {what} as floats, in twice the memory, because {reason}.")


def _target(weight: Encoded) -> Target:
    return Target(weight.shape, 0 if weight.encoding.members[1].per(0) else 1)


def _module_of(name: str) -> str:
    """Experts go by their layer, since an engine may have its own name for their block."""
    return f"{_layer_of(name)}experts" if ".experts." in f"{name}." else name


def _layer_of(name: str) -> str:
    return name[: found.end()] if (found := _NUMBER.search(name)) else ""


def held_as_codes(model: torch.nn.Module) -> dict[str, str]:
    """The published names of its packed weights, each with its value of `--quantize`."""
    return {
        name: kind for _, layer in packed_layers(model) for name, kind in vars(layer)[_MARK].items()
    }


def packed_layers(model: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    return [(name, layer) for name, layer in model.named_modules() if _MARK in vars(layer)]


def with_shapes(weights: Iterable[tuple[str, torch.Tensor]], as_words: bool) -> Weights:
    """int8 codes come with their shape. Outside `filling`, they must also come as words."""
    for name, tensor in weights:
        if name.endswith(".weight_packed") and tensor.dtype == torch.int8:
            yield f"{name.removesuffix('packed')}shape", torch.tensor(tensor.shape, device="cpu")
            tensor = (tensor ^ _SIGN).view(torch.int32) if as_words else tensor
        yield name, tensor


@contextmanager
def filling(model: torch.nn.Module) -> Iterator[None]:
    """Meanwhile, words are plain int8 codes, so that a rank reads only its own as they are stored.

    A scale that is still NaN at the end shows a layer that got floats in the place of its codes.
    """
    own = {
        f"{prefix}.{name}": parameter
        for prefix, layer in packed_layers(model)
        for name, parameter in layer.named_parameters(recurse=False)
        if not parameter.is_meta
    }
    words = [parameter for name, parameter in own.items() if name.endswith("weight_packed")]
    scales = {name: parameter for name, parameter in own.items() if name.endswith("weight_scale")}
    for parameter in words:
        codes = parameter.data.view(torch.int8)
        is_turned = getattr(parameter, "is_transposed", False)  # [experts, inputs / 4, outputs]
        parameter.data = codes.view(len(codes), -1, parameter.shape[2]) if is_turned else codes
    for parameter in scales.values():
        parameter.data.fill_(torch.nan)
    yield
    for parameter in words:
        codes = parameter.data.bitwise_xor_(_SIGN)
        if getattr(parameter, "is_transposed", False):
            outputs = codes.shape[2]
            codes = codes.view(len(codes), -1, outputs * 4)
            for matrix in codes:
                matrix.copy_(matrix.view(-1, 4, outputs).mT.flatten(1).clone())
        parameter.data = codes.view(torch.int32)
    if unfilled := [name for name, parameter in scales.items() if parameter.data.isnan().any()]:
        raise ShardprepError(
            f"The engine did not fill {some_of(unfilled)} from the shards. To load them as floats, "
            """add --model-loader-extra-config '{"packed": false}'."""
        )
