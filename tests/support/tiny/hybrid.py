"""Tiny models with layers that keep a state."""

from support.tiny.sizes import GQA, QWEN_EXPERTS, config

LINEAR_ATTENTION = {
    **GQA,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
LINEAR_MIXTURE = {**LINEAR_ATTENTION, **QWEN_EXPERTS, "shared_expert_intermediate_size": 100}

HYBRID = {
    "qwen3_5_text": config("qwen3_5_text", LINEAR_ATTENTION),
    "qwen3_5_moe_text": config("qwen3_5_moe_text", LINEAR_MIXTURE),
}
