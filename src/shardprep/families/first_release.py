"""What the first release understood of a config. Shards of any other model need format 2."""

from collections.abc import Mapping
from typing import Any

from shardprep.families import configs_of
from shardprep.families.blocks.t5 import t5_feed_forward
from shardprep.families.blueprint import Blueprint
from shardprep.families.configs.config import Config

_TYPES = {
    *("bloom", "cohere", "cohere2", "deepseek_v3", "falcon", "gemma", "gemma2", "gemma3"),
    *("gemma3_text", "glm", "glm4", "glm4_moe", "gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox"),
    *("gpt_oss", "gptj", "granite", "llama", "llama4", "llama4_text", "ministral3", "mistral"),
    *("mistral3", "mixtral", "mpt", "olmo2", "olmo3", "opt", "phi", "phi3", "qwen2", "qwen2_moe"),
    *("qwen3", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe"),
    *("smollm3", "starcoder2", "t5"),
}
# The sizes that it had no default for, and the exceptions to that.
_SIZES = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "d_ff", "d_kv"),
    *("intermediate_size", "intermediate_size_mlp", "moe_intermediate_size", "num_experts"),
    *("shared_expert_intermediate_size", "num_local_experts", "n_routed_experts", "kv_lora_rank"),
    *("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "linear_num_key_heads"),
    *("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
)
_WITH_DEFAULTS = {
    "gemma3_text": _SIZES,
    "gpt_neo": ("intermediate_size",),
    "gpt_neox": ("intermediate_size",),
}
_TIE = "tie_word_embeddings"
_POSITION_TABLES = ("gpt2", "gpt_bigcode", "gpt_neo")


def was_understood(values: Mapping[str, Any], blueprint: Blueprint) -> bool:
    config, text = configs_of(values)
    sizes = [key for key in _SIZES if key not in _WITH_DEFAULTS.get(text.model_type, ())]
    sizes += ["max_position_embeddings"] if text.model_type in _POSITION_TABLES else []
    if text.declares("mlp_only_layers") and not _has_qwen3_keys(text):
        sizes.remove("intermediate_size")  # no layer has it
    named_type = text.given.get("model_type", text.model_type)
    return not (
        not {config.model_type, text.model_type} <= _TYPES
        or named_type != text.model_type
        or any(text.declares(key) and not text.gives(key) for key in sizes)
        or blueprint.activations & {"prelu", "xielu"}
        or any(0 in weight.axes for weight in blueprint.weights.values())
        or (blueprint.tie_head and config.model_type == "llama4" and not config.get(_TIE))
        or (text.model_type == "t5" and _is_new_t5(text, blueprint.auto_class))
        or (text.model_type == "qwen3_5_moe_text" and _has_qwen3_keys(text))
    )


def _is_new_t5(config: Config, auto_class: str) -> bool:
    overridden = t5_feed_forward(config)[0] != config.get("feed_forward_proj").startswith("gated-")
    return overridden or auto_class == "AutoModelForTokenClassification"


def _has_qwen3_keys(config: Config) -> bool:
    experts = config.get("num_local_experts") in (None, config.get("num_experts"))
    dense = config.get("mlp_only_layers") or config.get("decoder_sparse_step") not in (None, 1)
    return bool(dense or not experts)
