"""adapter_config.json: which options are honoured, and what they say of one module."""

import math
import re
from typing import Any

from shardprep.base.errors import ShardprepError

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
    *("megatron_core", "qalora_group_size", "eva_config", "merge_weights"),
}
# The other initialisations (PiSSA, OLoRA, LoftQ, ...) also change the base weights.
_HARMLESS_VALUES = {
    "bias": ("none", "all", "lora_only"),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "nora"),
}


class Settings:
    def __init__(self, label: str, values: dict[str, Any]) -> None:
        self.label, self._values = label, values
        if (kind := values.get("peft_type")) != "LORA":
            raise self.refusal(f"is of type {kind!s:.40}, and only LORA can be merged")
        for key, value in values.items():
            if value and key not in _UNDERSTOOD and value not in _HARMLESS_VALUES.get(key, ()):
                raise self.refusal(f"sets {key:.60}={value!r:.60}, which shardprep can't merge")
        self.has_magnitudes = bool(values.get("use_dora"))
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
        return rank, self._of(name, "alpha_pattern", "lora_alpha") / divisor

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
