"""What Unsloth adds to an adapter's config, and the order of its factors for stacked experts.

peft interleaves the experts' columns of `lora_B`. From February to September 2026, Unsloth trained
with each expert's columns side by side, and did not say so. Later saves record which they have.
"""

from typing import Any

_ORDER, _DETAIL = "lora_B_layout", "unsloth_fused_expert_lora"
KEYS = (_ORDER, _DETAIL, "unsloth_training_method")

_SIDE_BY_SIDE, _INTERLEAVED = "grouped_by_expert", "rank_major"
_OWN_PARAMETERS = ("gate_up_proj", "down_proj")
# It left the experts of any other type to peft.
_OWN_TYPES = (
    *("deepseek_v3", "ernie4_5_moe", "ernie4_5_vl_moe", "gemma4", "glm4_moe", "glm4_moe_lite"),
    *("gpt_oss", "kimi_k2", "lfm2_moe", "mixtral", "qwen3_5_moe", "qwen3_moe", "qwen3_next"),
    "qwen3_vl_moe",
)


def is_side_by_side(config: dict[str, Any], model_type: str, parameter: str) -> bool:
    """Raises ValueError with a key whose value is not understood."""
    mapping = _object(config, "auto_mapping")  # which holds a copy that survives peft's own saves
    for record in (config, mapping):
        detail = _object(record, _DETAIL)
        if detail.get("lora_A_layout", _SIDE_BY_SIDE) != _SIDE_BY_SIDE:
            raise ValueError("lora_A_layout")
        own = _object(_object(detail, "parameters"), parameter)
        if order := own.get(_ORDER) or detail.get(_ORDER) or record.get(_ORDER):
            if order not in (_SIDE_BY_SIDE, _INTERLEAVED):
                raise ValueError(_ORDER)
            return bool(order == _SIDE_BY_SIDE)
        if detail:
            raise ValueError(_DETAIL)
    is_own = parameter in _OWN_PARAMETERS and model_type.removesuffix("_text") in _OWN_TYPES
    return is_own and bool(mapping.get("unsloth_fixed"))


def _object(parent: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(value := parent.get(key) or {}, dict):
        raise ValueError(key)
    return value
