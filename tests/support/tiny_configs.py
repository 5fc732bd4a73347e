"""A tiny config for every supported model type, and for each switch that changes tensors."""

TOKENS = {"vocab_size": 509, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MHA = {
    **TOKENS,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "intermediate_size": 384,
    "max_position_embeddings": 128,
}
GQA = {**MHA, "num_key_value_heads": 4}
GPT2 = {**TOKENS, "n_embd": 128, "n_layer": 2, "n_head": 8, "n_positions": 128}
FALCON = {**TOKENS, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 8}
OPT = {**MHA, "ffn_dim": 384, "word_embed_proj_dim": 128}
T5 = {
    **TOKENS,
    "d_model": 128,
    "d_kv": 24,
    "d_ff": 200,
    "num_layers": 2,
    "num_heads": 8,
    "decoder_start_token_id": 0,
}
LOCAL_EXPERTS = {**GQA, "num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {**GQA, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
ROUTED_EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
DEEPSEEK = {
    **MHA,
    **ROUTED_EXPERTS,
    "num_key_value_heads": 8,
    "kv_lora_rank": 32,
    "q_lora_rank": 48,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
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
LLAMA4 = {
    **LOCAL_EXPERTS,
    "head_dim": 16,
    "intermediate_size": 128,
    "intermediate_size_mlp": 200,
    "interleave_moe_layer_step": 2,
    "no_rope_layers": [1, 0],
    "attention_chunk_size": 32,
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 2,
    "out_hidden_size": 128,
    "patch_size": 4,
    "num_position_embeddings": 16,
}
IMAGE_TOKEN = 500


def config(model_type, base, **changes):
    return {"model_type": model_type, **base, **changes}


TINY_CONFIGS = {
    "opt": config("opt", OPT),
    "opt350": config("opt", OPT, word_embed_proj_dim=64, do_layer_norm_before=False),
    "opt_bare": config("opt", OPT, enable_bias=False, layer_norm_elementwise_affine=False),
    "llama": config("llama", GQA),
    "llama_tied": config("llama", GQA, tie_word_embeddings=True),
    "llama_mqa": config("llama", GQA, num_key_value_heads=1, attention_bias=True, mlp_bias=True),
    "llama_odd": config(
        "llama", GQA, hidden_size=144, num_attention_heads=9, num_key_value_heads=3
    ),
    "mistral": config("mistral", GQA, sliding_window=6),
    "ministral": config(
        "ministral",
        GQA,
        head_dim=16,
        sliding_window=6,
        layer_types=["full_attention", "sliding_attention"],
    ),
    "ministral3": config("ministral3", GQA, head_dim=16),
    "qwen2": config("qwen2", GQA, num_key_value_heads=2),
    "qwen3": config("qwen3", GQA, head_dim=32),
    "gemma": config("gemma", GQA, head_dim=32),
    "gemma2": config("gemma2", GQA, head_dim=32),
    "gemma3_text": config("gemma3_text", GQA, head_dim=32),
    "phi": config("phi", MHA),
    "phi_qk_norm": config("phi", GQA, qk_layernorm=True),
    "phi3": config("phi3", GQA, num_key_value_heads=2),
    "olmo2": config("olmo2", GQA),
    "olmo3": config("olmo3", GQA, num_key_value_heads=2),
    "granite": config("granite", GQA, logits_scaling=2.0, embedding_multiplier=3.0),
    "starcoder2": config("starcoder2", GQA),
    "smollm3": config("smollm3", GQA, no_rope_layer_interval=2),
    "cohere": config("cohere", GQA),
    "cohere_qk_norm": config("cohere", GQA, use_qk_norm=True, num_key_value_heads=2),
    "cohere2": config("cohere2", GQA),
    "glm": config("glm", GQA, head_dim=16),
    "glm4": config("glm4", GQA, head_dim=16),
    "mixtral": config("mixtral", LOCAL_EXPERTS),
    "qwen2_moe": config("qwen2_moe", QWEN_EXPERTS, shared_expert_intermediate_size=100),
    "qwen3_moe": config("qwen3_moe", QWEN_EXPERTS),
    "qwen3_moe_mixed": config("qwen3_moe", QWEN_EXPERTS, mlp_only_layers=[0]),
    "glm4_moe": config("glm4_moe", {**GQA, **ROUTED_EXPERTS}, head_dim=16, use_qk_norm=True),
    "gpt_oss": config("gpt_oss", LOCAL_EXPERTS, head_dim=16),
    "deepseek_v3": config("deepseek_v3", DEEPSEEK),
    "deepseek_v3_lite": config("deepseek_v3", DEEPSEEK, q_lora_rank=None, n_shared_experts=2),
    "qwen3_5_text": config("qwen3_5_text", LINEAR_ATTENTION),
    "qwen3_5_moe_text": config("qwen3_5_moe_text", LINEAR_MIXTURE),
    "llama4_text": config("llama4_text", LLAMA4),
    "bloom": config("bloom", TOKENS, hidden_size=128, n_layer=2, n_head=8),
    "bloom_six_heads": config("bloom", TOKENS, hidden_size=96, n_layer=2, n_head=6),
    "gpt_neox": config("gpt_neox", MHA),
    "gpt_neox_serial": config("gpt_neox", MHA, use_parallel_residual=False, attention_bias=False),
    "gptj": config("gptj", GPT2, rotary_dim=8),
    "gpt2": config("gpt2", GPT2),
    "gpt_neo": config(
        "gpt_neo",
        TOKENS,
        hidden_size=128,
        num_layers=2,
        num_heads=8,
        max_position_embeddings=128,
        attention_types=[[["global", "local"], 1]],
        window_size=6,
    ),
    "gpt_bigcode": config("gpt_bigcode", GPT2),
    "gpt_bigcode_mha": config("gpt_bigcode", GPT2, multi_query=False),
    "falcon7": config("falcon", FALCON),
    "falcon40": config("falcon", FALCON, num_kv_heads=2, new_decoder_architecture=True),
    "falcon11": config(
        "falcon", FALCON, num_kv_heads=4, new_decoder_architecture=True, num_ln_in_parallel_attn=1
    ),
    "falcon_rw": config(
        "falcon", FALCON, alibi=True, multi_query=False, parallel_attn=False, bias=True
    ),
    "mpt": config("mpt", TOKENS, d_model=128, n_layers=2, n_heads=8, max_seq_len=128),
    "t5": config("t5", T5),
    "t5_gated": config("t5", T5, feed_forward_proj="gated-gelu", tie_word_embeddings=False),
    "gemma3": {
        "model_type": "gemma3",
        "text_config": config("gemma3_text", GQA, head_dim=32),
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
        "image_token_index": IMAGE_TOKEN,
    },
    "mistral3": {
        "model_type": "mistral3",
        "text_config": config("mistral", GQA, head_dim=16),
        "vision_config": config("pixtral", VISION, head_dim=16),
        "image_token_index": IMAGE_TOKEN,
        "tie_word_embeddings": False,
    },
    "llama4": {
        "model_type": "llama4",
        "text_config": config("llama4_text", LLAMA4),
        "vision_config": {
            **VISION,
            "intermediate_size": 128,
            "vision_output_dim": 40,
            "projector_input_dim": 40,
            "projector_output_dim": 40,
        },
        "image_token_index": IMAGE_TOKEN,
    },
    "qwen3_5": {
        "model_type": "qwen3_5",
        "text_config": config("qwen3_5_text", LINEAR_ATTENTION),
        "vision_config": QWEN_VISION,
    },
    "qwen3_5_moe": {
        "model_type": "qwen3_5_moe",
        "text_config": config("qwen3_5_moe_text", LINEAR_MIXTURE),
        "vision_config": QWEN_VISION,
    },
}
