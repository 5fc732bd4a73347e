"""Tiny models that take images."""

from support.tiny.hybrid import LINEAR_ATTENTION, LINEAR_MIXTURE
from support.tiny.sizes import (
    GQA,
    IMAGE_TOKEN,
    LLAMA4,
    config,
)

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

MULTIMODAL = {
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
