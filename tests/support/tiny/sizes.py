"""The sizes that tiny configs share."""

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
LLAMA4 = {
    **LOCAL_EXPERTS,
    "head_dim": 16,
    "intermediate_size": 128,
    "intermediate_size_mlp": 200,
    "interleave_moe_layer_step": 2,
    "no_rope_layers": [1, 0],
    "attention_chunk_size": 32,
}
IMAGE_TOKEN = 500

# Nothing here divides by 2 or 3: five groups are dealt whole, and two are shared by three ranks.
FIVE_GROUPS = {
    **MHA,
    "hidden_size": 80,
    "num_attention_heads": 10,
    "num_key_value_heads": 5,
    "intermediate_size": 104,
}
TWO_GROUPS = {**FIVE_GROUPS, "num_key_value_heads": 2}
WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}


def config(model_type, base, **changes):
    return {"model_type": model_type, **base, **changes}
