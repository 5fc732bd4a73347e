"""A model's tensors under their usual names, and the steps that change their values."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from math import prod
from typing import Any

from shardprep.base.dtypes import FLOATS, NAMES
from shardprep.base.errors import ShardprepError, UsageError, some_of
from shardprep.encodings.decoding import Encoded
from shardprep.encodings.encoding import Encoding, encoding_names
from shardprep.encodings.quantizing import QUANTIZERS, quantizable
from shardprep.encodings.recognition import coded_weights
from shardprep.encodings.settings import without_settings
from shardprep.encodings.stacks import aligned
from shardprep.families.blueprint import Blueprint
from shardprep.geometry.plan import Item
from shardprep.layouts.layout import Contents
from shardprep.prepare.adapter import Adapter
from shardprep.prepare.matching import same_values
from shardprep.tensors.cast import cast
from shardprep.tensors.rows import reshaped
from shardprep.tensors.tensor import Tensor

_DTYPE_KEYS = ("dtype", "torch_dtype")
_PARTS = ("text_config", "vision_config", "audio_config")


@dataclass(frozen=True)
class Prepared:
    config: dict[str, Any]
    blueprint: Blueprint
    dtype: str  # the one that it runs in
    quantize: str | None
    tensors: dict[str, Tensor]  # logical ones, in the order of writing
    tied: dict[str, str] = field(default_factory=dict)  # not stored -> the weight that it equals
    spare: dict[str, Tensor] = field(default_factory=dict)  # scales that only other engines read
    carried: "Prepared | None" = None  # what transformers skips, such as prediction layers

    @property
    def encodings(self) -> dict[str, Encoding]:
        tensors = (item for item in self.tensors.items() if item[0] not in self.tied)
        return {name: tensor.encoding for name, tensor in tensors if isinstance(tensor, Encoded)}

    @property
    def has_source_codes(self) -> bool:
        """Whether it is quantized by another tool, whose settings its config then has."""
        tensors = chain(
            self.tensors.values(), self.carried.tensors.values() if self.carried else ()
        )
        return not self.quantize and any(isinstance(tensor, Encoded) for tensor in tensors)

    @property
    def stored_dtype(self) -> str:
        """That of most of its floats."""
        elements = Counter[str]()
        for tensor in self.tensors.values():
            if tensor.dtype in FLOATS and not isinstance(tensor, Encoded):
                elements[tensor.dtype] += prod(tensor.shape)
        return max(elements, key=elements.__getitem__, default=self.dtype)

    @property
    def carried_label(self) -> str:
        """For messages."""
        names = self.carried.tensors if self.carried else ()
        predictions = self.blueprint.predictions
        others = [n for n in names if not self.blueprint.bare(n).startswith(tuple(predictions))]
        kinds = ["the prediction layers"] * (len(others) < len(names))
        kinds += [f"tensors that the model never reads ({some_of(others)})"] * bool(others)
        return " and ".join(kinds)

    def changed(
        self,
        dtype: str | None,
        quantize: str | None,
        adapters: Sequence[Adapter] = (),
        experts: bool = True,
    ) -> "Prepared":
        """After one split's options. Release 0.1 did not quantize `experts`."""
        if adapters and self.has_source_codes and not (dtype or quantize):
            raise UsageError(
                f"An adapter can't be merged into {' and '.join(encoding_names(self.encodings))} "
                "codes. Add --dtype bfloat16 to dequantize them, or --quantize int8 or fp8 to "
                "round them anew."
            )
        return self.adapted(adapters).tie().in_precision(dtype, quantize, self, experts)

    def adapted(self, adapters: Sequence[Adapter]) -> "Prepared":
        config, blueprint, tensors = self.config, self.blueprint, self.tensors
        for adapter in adapters:
            config, blueprint, tensors = adapter.merged_into(config, blueprint, tensors)
        return replace(self, config=config, blueprint=blueprint, tensors=tensors)

    def tie(self, rows: int | None = None) -> "Prepared":
        """Leave out what may be tied and has the same values, in all rows or the first `rows`."""
        tensors, pairs = self.tensors, self.blueprint.tied.items()
        return replace(
            self, tied={a: b for a, b in pairs if same_values(tensors[a], tensors[b], rows)}
        )

    def in_precision(
        self,
        dtype: str | None,
        quantize: str | None,
        like: "Prepared | None" = None,
        experts: bool = True,
    ) -> "Prepared":
        """A tensor that is not cast takes the type that it has in `like`."""
        if self.has_source_codes and not (dtype or quantize):
            return self
        carried = self.carried and self.carried.in_precision(dtype, quantize)
        if dtype or quantize:
            self._require_known_codes()
        if self.quantize and (dtype is None or QUANTIZERS[self.quantize].survives_casts):
            quantize = quantize or self.quantize
        tensors, originals = {}, (like or self).tensors
        for name, tensor in self.tensors.items():
            original = originals.get(name)
            target = quantize and quantizable(self.blueprint, name, experts)
            is_reshard = quantize == self.quantize  # which rounds nothing for the first time
            if not (quantize and target) or (is_reshard and not isinstance(original, Encoded)):
                tensors[name] = self._as_floats(name, tensor, original, dtype)
            elif is_reshard and tensor is original:
                tensors[name] = tensor
            else:
                tensors[name] = QUANTIZERS[quantize].encode(name, tensor, target.output_axis)
        tensors |= {name: tensors[source] for name, source in self.tied.items()}
        model = replace(self, quantize=quantize, tensors=tensors, spare={}, carried=carried)
        return model._cast_to(dtype)

    def decoded(self, dtype: str | None) -> "Prepared":
        """With no codes left."""
        tensors = {n: self._as_floats(n, t, t, dtype) for n, t in self.tensors.items()}
        carried = self.carried and self.carried.decoded(dtype)
        self._require_known_codes()
        model = replace(self, quantize=None, tensors=tensors, spare={}, carried=carried)
        return model._cast_to(dtype)

    def running_in(self, dtype: str) -> "Prepared":
        """No tensor is cast: loading does that."""
        return replace(self, dtype=dtype, carried=self.carried and self.carried.running_in(dtype))

    def _cast_to(self, dtype: str | None) -> "Prepared":
        """For one whose tensors were. Only then do the configs inside its config change."""
        if dtype is None:
            return self
        parts = {key: part for key in _PARTS if isinstance(part := self.config.get(key), dict)}
        parts = {
            key: part | {own: NAMES[dtype] for own in _DTYPE_KEYS if own in part}
            for key, part in parts.items()
        }
        return replace(self, dtype=dtype, config=self.config | parts)

    def _require_known_codes(self) -> None:
        if self.carried and (unknown := list(coded_weights(self.carried.tensors))):
            raise ShardprepError(
                f"{some_of(unknown)} can be kept but not dequantized: the model has no such "
                "weight to give its shape. Leave out --dtype and --quantize."
            )

    def _as_floats(
        self, name: str, tensor: Tensor, original: Tensor | None, dtype: str | None
    ) -> Tensor:
        if tensor.dtype not in FLOATS:  # a table of indices
            return tensor
        never_rounded = self.blueprint.never_rounded.get(dtype or "")
        if original is None or (dtype is None and isinstance(original, Encoded)):
            dtype = dtype or self.dtype
        elif dtype is None or (never_rounded and re.search(never_rounded, name)):
            dtype = original.dtype
        return cast(tensor.decoded() if isinstance(tensor, Encoded) else tensor, dtype, name)

    def contents(self) -> Contents:
        encodings, stored = self.encodings, dict[Item, Tensor]()
        blueprint, spare_after = aligned(self.blueprint, encodings), self._places_of_spare()
        for name, tensor in self.tensors.items():
            weight = blueprint.weights.get(name)
            axes = weight.axes if weight else tensor.shape
            if isinstance(tensor, Encoded) and name in encodings:
                members = tensor.encoding.names(name), tensor.encoding.members, tensor.members
                for own, member, values in zip(*members, strict=True):
                    stored[Item(own, values.dtype, member.follow(axes))] = values
            elif name not in self.tied:
                stored[Item(name, tensor.dtype, axes)] = tensor
            for own, values in spare_after.get(name, {}).items():
                stored[Item(own, values.dtype, values.shape)] = values
        config = self.config if self.has_source_codes else without_settings(self.config)
        config = _refreshed(config, NAMES[self.dtype])
        whole = Contents(config, blueprint, self.dtype, self.quantize, stored, self.tied, encodings)
        return whole.followed_by(self.carried.contents()) if self.carried else whole

    def _places_of_spare(self) -> dict[str, dict[str, Tensor]]:
        """Each follows the last tensor of the nearest module around it, so stays in its layer."""
        last, places = dict[str, str](), defaultdict[str, dict[str, Tensor]](dict)
        for name in self.tensors if self.spare else ():
            last |= dict.fromkeys(_modules_around(name), name)
        for name, tensor in self.spare.items():
            places[next(last[m] for m in _modules_around(name) if m in last)][name] = tensor
        return places


def _modules_around(name: str) -> Iterator[str]:
    """From the innermost to the whole model, which has no name."""
    while name:
        yield (name := name.rpartition(".")[0])


def in_source_shapes(contents: Contents) -> Contents:
    """For an ordinary checkpoint, in which codes are shaped as their own format has them."""
    tails = {e.names(name)[0]: e.tail for name, e in contents.encodings.items() if e.tail}
    tensors = {}
    for item, tensor in contents.tensors.items():
        if tail := tails.get(item.name):
            tensor = reshaped(tensor, (*item.shape[:-1], item.shape[-1] // tail, tail))
            item = item._replace(axes=tensor.shape)
        tensors[item] = tensor
    return replace(contents, tensors=tensors)


def _refreshed(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Less what no longer describes the weights."""
    kept = {k: v for k, v in config.items() if k not in ("transformers_weights", "torch_dtype")}
    kept["dtype"] = dtype
    if "torch_dtype" in config:  # for transformers 4, which the kernel layout needs
        kept["torch_dtype"] = dtype
    return kept
