"""A model's tensors under their usual names, and the steps that change their values."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from shardprep.base.dtypes import NAMES
from shardprep.encodings import encoding_for
from shardprep.encodings.encoding import Encoded, members_of
from shardprep.families.blueprint import Blueprint, Role
from shardprep.families.first_release import was_understood
from shardprep.geometry.plan import Item
from shardprep.layouts.layout import Contents
from shardprep.prepare.adapter import Adapter
from shardprep.prepare.matching import same_values
from shardprep.tensors.tensor import Tensor


@dataclass(frozen=True)
class Prepared:
    config: dict[str, Any]
    blueprint: Blueprint
    dtype: str  # the one that it runs in
    quantize: str | None
    tensors: dict[str, Tensor]  # logical ones, in the order of writing
    tied: dict[str, str] = field(default_factory=dict)  # not stored -> the weight that it equals

    def changed(
        self, dtype: str | None, quantize: str | None, adapters: Sequence[Adapter] = ()
    ) -> "Prepared":
        """After one split's options."""
        return self.adapted(adapters).tie().in_precision(dtype, quantize, like=self)

    def adapted(self, adapters: Sequence[Adapter]) -> "Prepared":
        tensors = self.tensors
        for adapter in adapters:
            tensors = adapter.apply(self.blueprint, tensors)
        return replace(self, tensors=tensors)

    def tie(self, rows: int | None = None) -> "Prepared":
        """Leave out what may be tied and has the same values, in all rows or the first `rows`."""
        tensors, pairs = self.tensors, self.blueprint.tied.items()
        return replace(
            self, tied={a: b for a, b in pairs if same_values(tensors[a], tensors[b], rows)}
        )

    def in_precision(
        self, dtype: str | None, quantize: str | None, like: "Prepared | None" = None
    ) -> "Prepared":
        """A tensor that is not cast takes the type that it has in `like`."""
        quantize, tensors = self.quantize or quantize, {}
        never_rounded = self.blueprint.never_rounded.get(dtype or "")
        for name, tensor in self.tensors.items():
            original = (like or self).tensors[name]
            if dtype is None:
                target = self.dtype if isinstance(original, Encoded) else original.dtype
            else:
                is_spared = never_rounded and re.search(never_rounded, name)
                target = original.dtype if is_spared else dtype
            encoding = encoding_for(self.blueprint.weights.get(name), quantize)
            tensors[name] = encoding.encode(tensor, target, name)
        tensors |= {name: tensors[source] for name, source in self.tied.items()}
        return replace(self, dtype=dtype or self.dtype, quantize=quantize, tensors=tensors)

    def contents(self) -> Contents:
        stored = {}
        for name, tensor in self.tensors.items():
            if name not in self.tied:
                weight, members = self.blueprint.weights.get(name), members_of(tensor)
                axes = weight.axes if weight else tensor.shape
                for suffix, own in encoding_for(weight, self.quantize).member_axes(axes).items():
                    stored[Item(name + suffix, members[suffix].dtype, own)] = members[suffix]
        config = _refreshed(self.config, NAMES[self.dtype], top=True)
        least = 1 if was_understood(self.config, self.blueprint) else 2
        return Contents(config, self.blueprint, self.dtype, self.quantize, stored, self.tied, least)

    def precision_notes(self) -> list[str]:
        if not (self.quantize and Role.EXPERTS in self.blueprint.roles.values()):
            return []
        return [
            f"{self.quantize} covers attention, dense MLPs and shared experts. The routed experts, "
            f"most of this model, are not quantized: they stay {NAMES[self.dtype]}."
        ]


def _refreshed(config: dict[str, Any], dtype: str, top: bool) -> dict[str, Any]:
    """Less what no longer describes the weights."""
    stale = ("quantization_config", "compression_config", "transformers_weights", "torch_dtype")
    kept = {key: value for key, value in config.items() if key not in stale}
    if top or "dtype" in config or "torch_dtype" in config:
        kept["dtype"] = dtype
    if "torch_dtype" in config:  # for transformers 4, which the kernel layout needs
        kept["torch_dtype"] = dtype
    for key in ("text_config", "vision_config"):
        if top and isinstance(kept.get(key), dict):
            kept[key] = _refreshed(kept[key], dtype, top=False)
    return kept
