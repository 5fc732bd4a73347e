"""Reads a PEFT LoRA adapter and folds it into the base model's tensors."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from shardprep.base import limits
from shardprep.base.dtypes import FLOATS
from shardprep.base.errors import ShardprepError, some_of
from shardprep.base.json_files import parse_object
from shardprep.checkpoints.weights_file import read_weights
from shardprep.families.blueprint import Blueprint
from shardprep.prepare.matching import check_fit
from shardprep.storage.addresses import StrPath, recorded_commit
from shardprep.storage.local.file import LocalFile
from shardprep.storage.location import Location, Origin
from shardprep.storage.opening import open_location
from shardprep.tensors.lora import WithLora
from shardprep.tensors.tensor import Tensor

CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_MERGE_FIRST = "Merge it with peft's merge_and_unload, save the result, and split that."

# Options that are honoured, or that can't change the merged weights. Any other must be unset.
# `fan_in_fan_out` follows the layer's own orientation, as it does in peft.
_UNDERSTOOD = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"),
    *("fan_in_fan_out", "modules_to_save", "target_modules", "exclude_modules"),
    *("layers_to_transform", "layers_pattern", "lora_dropout", "inference_mode", "task_type"),
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "runtime_config"),
    *("megatron_core", "qalora_group_size", "eva_config", "merge_weights"),
}
# The other initialisations (PiSSA, OLoRA, LoftQ, ...) also change the base weights.
_HARMLESS_VALUES = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


class Adapter:
    def __init__(self, location: Location) -> None:
        self.location, label = location, location.label
        weights = next(filter(location.has, _WEIGHTS), None)
        if weights is None or not location.has(CONFIG):
            raise ShardprepError(
                f"{label} is not a PEFT adapter: it needs {CONFIG} and {_WEIGHTS[0]}. "
                "Give --adapter the folder that peft's save_pretrained wrote."
            )
        self.config = parse_object(location.read(CONFIG, limits.CONFIG_BYTES), f"{label}/{CONFIG}")
        if (kind := self.config.get("peft_type")) != "LORA":
            raise self._refusal(f"is of type {kind!s:.40}, and only LORA can be merged")
        for key, value in self.config.items():
            if value and key not in _UNDERSTOOD and value not in _HARMLESS_VALUES.get(key, ()):
                raise self._refusal(f"sets {key:.60}={value!r:.60}, which shardprep can't merge")
        self.file = LocalFile(location.local_path(weights))

    def apply(self, blueprint: Blueprint, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        usual = {blueprint.bare(name): name for name in tensors}
        merged = dict(tensors)
        factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
        tables, strays = set(), []
        for key, tensor in read_weights(self.file).items():
            key = key.removeprefix("base_model.model.")
            factor = _FACTOR.fullmatch(key)
            target = f"{factor[1]}.weight" if factor else key.replace(".base_layer.", ".")
            if (name := usual.get(blueprint.bare(target))) is None:
                strays.append(key)
            elif factor:
                factors[factor[1]][factor[2] or factor[3]] = tensor
                if factor[3]:  # any lookup table, whose update peft transposes
                    tables.add(factor[1])
            else:
                merged[name] = check_fit(f"The adapter's {key}", tensor, tensors[name].shape)
        if strays:
            raise ShardprepError(
                f"The adapter holds {some_of(strays)}, with no place in this model. Give --model "
                f"its base, {self.config.get('base_model_name_or_path')!s:.200}."
            )
        for module, pair in factors.items():
            name = usual[blueprint.bare(f"{module}.weight")]
            if name in blueprint.tied or name in blueprint.tied.values():
                raise self._refusal(f"adapts {module}, whose weight is tied to another")
            weight = blueprint.weights.get(name)
            transposed = module in tables or bool(weight and weight.output_axis)
            merged[name] = self._merge(module, merged[name], pair, transposed)
        return merged

    def _merge(self, module: str, weight: Tensor, pair: dict[str, Tensor], turned: bool) -> Tensor:
        rank, alpha = (
            self._setting(module, "rank_pattern", "r"),
            self._setting(module, "alpha_pattern", "lora_alpha"),
        )
        shape = weight.shape[::-1] if turned else weight.shape
        expected = {"A": (rank, *shape[1:2]), "B": (*shape[:1], rank)}
        found = {key: factor.shape for key, factor in pair.items() if factor.dtype in FLOATS}
        if len(shape) != 2 or found != expected or not rank:
            raise ShardprepError(
                f"The adapter's factors for {module} do not make a rank-{rank} update of shape "
                f"{list(weight.shape)}. Check that --model is the base it was trained on."
            )
        scaling = alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
        return WithLora(weight, pair["A"], pair["B"], scaling, turned)

    def _setting(self, module: str, patterns_key: str, key: str) -> float:
        """The value of the first pattern that matches the module's name, as peft chooses it."""
        value: Any = self.config.get(key, 8)
        try:
            for pattern, special in (self.config.get(patterns_key) or {}).items():
                if re.match(rf"(.*\.)?({pattern})$", module):
                    value = special
                    break
            if math.isfinite(value):
                return value  # type: ignore[no-any-return]
        except (AttributeError, TypeError, OverflowError, re.error):
            pass
        raise ShardprepError(
            f"{self.location.label}/{CONFIG} has an unusable {key} or {patterns_key}. "
            "Restore it from the training run."
        )

    def _refusal(self, cause: str) -> ShardprepError:
        return ShardprepError(f"The adapter {self.location.label} {cause}. {_MERGE_FIRST}")


def open_adapters(
    addresses: StrPath | Sequence[StrPath] | None, merged: Sequence[Origin] = ()
) -> list[Adapter]:
    """One that is among those `merged` before is taken at the same commit."""
    given = [addresses] if isinstance(addresses, str | os.PathLike) else addresses or []
    return [Adapter(open_location(one, (CONFIG,), recorded_commit(one, merged))) for one in given]
