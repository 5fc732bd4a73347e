"""adapter_config.json: which options are honoured, and what they say of one module."""

import math
import re
from typing import Any

from shardprep.base.errors import ShardprepError
from shardprep.prepare.adapter import unsloth

CONFIG = "adapter_config.json"
_MERGE_FIRST = "Merge it with peft's merge_and_unload, save the result, and split that."

# Options that are honoured, or that can't change the merged weights. Any other must be unset.
# `fan_in_fan_out` follows the layer's own orientation, as it does in peft.
_UNDERSTOOD = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
    *("fan_in_fan_out", "modules_to_save", "target_modules", "exclude_modules", "lora_bias"),
    *("target_parameters", "trainable_token_indices", "ensure_weight_tying"),
    *("modules_to_tie", "target_modules_to_tie"),
    *("layers_to_transform", "layers_pattern", "lora_dropout", "inference_mode", "task_type"),
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "runtime_config"),
    *("megatron_core", "qalora_group_size", "merge_weights", *unsloth.KEYS),
    # These count only with their own `init_lora_weights`.
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
# Variants that even an empty object switches on.
_VARIANTS = ("arrow_config", "kasa_config", "monteclora_config", "use_bdlora", "velora_config")
# The other initialisations (PiSSA, OLoRA, LoftQ, ...) also change the base weights.
_HARMLESS_VALUES = {
    "bias": ("none", "all", "lora_only"),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "nora"),
}


class LoraConfig:
    def __init__(self, label: str, values: dict[str, Any]) -> None:
        self.label, self._values = label, values
        if (kind := values.get("peft_type")) != "LORA":
            raise self.refusal(f"is of type {kind!s:.40}, and only LORA can be merged")
        for key, value in values.items():
            is_set = (
                bool(value) or type(value) in (int, float) or (key in _VARIANTS and value == {})
            )
            if is_set and key not in _UNDERSTOOD and value not in _HARMLESS_VALUES.get(key, ()):
                raise self.refusal(f"sets {key:.60}={value!r:.60}, which shardprep can't merge")
        self.has_magnitudes = bool(values.get("use_dora"))
        self.has_biases = bool(values.get("lora_bias"))
        self.trains_tokens = bool(values.get("trainable_token_indices"))
        # Otherwise its targets depend on the classes of the model's layers, or on peft's defaults.
        self.names_modules = str(values.get("target_modules")).lower() not in ("none", "all-linear")
        self.keeps_ties = bool(values.get("ensure_weight_tying"))
        self.base, self.task = str(values.get("base_model_name_or_path")), values.get("task_type")
        # Releases before 0.18 did not record it.
        numbers = re.match(r"(\d{1,5})\.(\d{1,5})\.(\d{1,5})", str(values.get("peft_version")))
        self.version = tuple(map(int, numbers.groups())) if numbers else (0, 0, 0)

    def rank_and_scaling(self, name: str) -> tuple[float, float]:
        rank = self._of(name, "rank_pattern", "r")
        if rank <= 0:
            raise self._unusable("r or rank_pattern")
        divisor = math.sqrt(rank) if self._values.get("use_rslora") else rank
        alpha = self._of(name, "alpha_pattern", "lora_alpha")
        if alpha == self._values.get("lora_alpha") == 0:
            raise self.refusal(
                "has lora_alpha 0, with which it changes nothing",
                f"Some exporters write that: put the training run's value in its {CONFIG}.",
            )
        return rank, alpha / divisor

    def targets_module(self, name: str, is_table: bool) -> bool:
        """As peft decides it. `is_table` for the embedding and the head."""
        if self._matches("exclude_modules", name) or self.trains_a_copy(f"{name}."):
            return False
        if not self.names_modules:
            return not (is_table and self._values.get("target_modules"))
        if not self._matches("target_modules", name):
            return False
        targets, layers = self._values["target_modules"], self._values.get("layers_to_transform")
        if isinstance(targets, str) or name in targets or layers in (None, []):
            return True
        return self._layer_of(name) in (layers if isinstance(layers, list) else [layers])

    def is_side_by_side(self, model_type: str, name: str) -> bool:
        """Whether each expert's columns of `lora_B` are, where peft would interleave them."""
        try:
            return unsloth.is_side_by_side(self._values, model_type, name.rpartition(".")[2])
        except ValueError as key:
            cause = f"has a {key} that does not tell how the factors for {name} are ordered"
            raise self.refusal(cause, "Merge it with Unsloth, and split the result.") from None

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{end}") for end in self._names("target_parameters"))

    def trains_a_copy(self, name: str) -> bool:
        """Whether the tensor is in a module that peft copies, leaving the original as it is."""
        return any(f".{module}." in f".{name}" for module in self._names("modules_to_save"))

    def tokens(self, module: str) -> list[int]:
        indices = self._values.get("trainable_token_indices")
        if isinstance(indices, dict):
            own = (value for key, value in indices.items() if f".{module}".endswith(f".{key}"))
            indices = next(own, None)
        if not (isinstance(indices, list) and all(type(index) is int for index in indices)):
            raise self._unusable("trainable_token_indices")
        return indices

    def _matches(self, key: str, name: str) -> bool:
        """A string is a pattern for the whole name, and a list holds endings."""
        if not isinstance(pattern := self._values.get(key), str):
            return any(f".{name}".endswith(f".{end}") for end in self._names(key))
        try:
            return bool(re.fullmatch(pattern, name))
        except re.error:
            raise self._unusable(key) from None

    def _layer_of(self, name: str) -> int | None:
        given = self._values.get("layers_pattern")
        lists = [given] if given and isinstance(given, str) else self._names("layers_pattern")
        try:
            for before in [rf"(?:^|.*?\.){one}" for one in lists] or [r".*?\.[^.]*"]:
                if found := re.match(rf"{before}\.(?P<layer>\d+)\.", name):
                    return int(found["layer"] or -1)
        except re.error:
            raise self._unusable("layers_pattern") from None
        return None

    def _names(self, key: str) -> list[Any]:
        if not isinstance(names := self._values.get(key) or [], list):
            raise self._unusable(key)
        return names

    def _of(self, name: str, patterns_key: str, key: str) -> float:
        """The value of the first pattern that matches the name, as peft chooses it."""
        value: Any = self._values.get(key, 8)
        try:
            for pattern, special in (self._values.get(patterns_key) or {}).items():
                if re.match(rf"(.*\.)?({pattern})$", name):
                    value = special
                    break
            if math.isfinite(value):
                return value  # type: ignore[no-any-return]
        except (AttributeError, TypeError, OverflowError, re.error):
            pass
        raise self._unusable(f"{key} or {patterns_key}")

    def _unusable(self, what: str) -> ShardprepError:
        return ShardprepError(
            f"{self.label}/{CONFIG} has an unusable {what}. Restore it from the training run."
        )

    def refusal(self, cause: str, cure: str = _MERGE_FIRST) -> ShardprepError:
        return ShardprepError(f"The adapter {self.label} {cause}. {cure}")
