"""Every supported `model_type`. docs/adding-a-family.md explains an entry."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from shardprep.families import classic
from shardprep.families.attention import GroupedAttention, hybrid_attention, latent_attention
from shardprep.families.blueprint import Blueprint
from shardprep.families.config import Config
from shardprep.families.feed_forward import (
    FUSED_MLP,
    Mlp,
    QwenMixture,
    deepseek_mixture,
    gpt_oss_mixture,
    llama4_mixture,
    mixtral_mixture,
)
from shardprep.families.llama_like import PRE_NORMS, LlamaLike
from shardprep.families.t5 import t5


@dataclass(frozen=True)
class Family:
    describe: Callable[[Blueprint, Config], None]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers', for absent keys
    # By target dtype: a pattern for the tensors that transformers refuses to round to it.
    never_rounded: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Multimodal:
    """A text model, which is cut, beside a vision tower, which is copied."""

    text_type: str  # when text_config names none
    vision: Mapping[str, str]  # bare prefix -> its usual spelling
    tied: bool = False
    text_prefix: str = "language_model."
    text_body: str = "model"


def _defaults(kv: int | None = None, head_dim: int | None = None, **more: Any) -> dict[str, Any]:
    return {"num_key_value_heads": kv, "head_dim": head_dim, **more}


_TIED = {"tie_word_embeddings": True}
_NO_BIAS = GroupedAttention(qkv_bias=False, output_bias=False)
_QK_NORM = GroupedAttention(has_qk_norm=True)
_SANDWICH = (*PRE_NORMS, "pre_feedforward_layernorm", "post_feedforward_layernorm")
_LLAMA = LlamaLike(feed_forward=Mlp(bias="mlp_bias"))
_OLMO = LlamaLike(
    replace(_QK_NORM, qk_norm="across heads"),
    norms=("post_attention_layernorm", "post_feedforward_layernorm"),
)
_COHERE = LlamaLike(
    GroupedAttention(qk_norm="per head", has_qk_norm="use_qk_norm"), norms=("input_layernorm",)
)
_GLM = LlamaLike(GroupedAttention(output_bias=False), FUSED_MLP)
_PHI = LlamaLike(
    GroupedAttention(True, True, "dense", qk_norm="layernorm", has_qk_norm="qk_layernorm"),
    Mlp(("fc1",), "fc2", bias=True),
    norms=("input_layernorm",),
    final_norm="final_layernorm",
    norm_bias=True,
    head_bias=True,
)
_STARCODER2 = LlamaLike(
    GroupedAttention("use_bias", "use_bias"), Mlp(("c_fc",), "c_proj", "use_bias"), norm_bias=True
)
_GLM4_MOE = LlamaLike(
    GroupedAttention(output_bias=False, has_qk_norm="use_qk_norm"),
    deepseek_mixture,
    prediction_layers=True,
)
_ROUTER = dict.fromkeys(("F16", "BF16"), r"\.gate\.(weight|e_score_correction_bias)$")
# Gemma 3 checkpoints leave out every key that has its default value.
_GEMMA3_SIZES = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
}

FAMILIES: dict[str, Family] = {
    "bloom": Family(classic.bloom, _TIED),
    "cohere": Family(_COHERE, _TIED),
    "cohere2": Family(replace(_COHERE, attention=GroupedAttention()), _TIED),
    "deepseek_v3": Family(
        LlamaLike(latent_attention, deepseek_mixture, prediction_layers=True),
        {"q_lora_rank": 1536, "first_k_dense_replace": 3},
        _ROUTER,
    ),
    "falcon": Family(classic.falcon, _TIED),
    "gemma": Family(LlamaLike(), _defaults(16, 256, **_TIED)),
    "gemma2": Family(LlamaLike(norms=_SANDWICH), _defaults(4, 256, **_TIED)),
    "gemma3_text": Family(
        LlamaLike(_QK_NORM, norms=_SANDWICH), {**_defaults(4, 256), **_TIED, **_GEMMA3_SIZES}
    ),
    "glm": Family(_GLM, _defaults(2, 128, attention_bias=True)),
    "glm4": Family(
        replace(_GLM, norms=(*PRE_NORMS, "post_self_attn_layernorm", "post_mlp_layernorm")),
        _defaults(2, 128, attention_bias=True),
    ),
    "glm4_moe": Family(_GLM4_MOE, _defaults(8, first_k_dense_replace=1), _ROUTER),
    "gpt2": Family(classic.gpt2, _TIED),
    "gpt_bigcode": Family(classic.gpt_bigcode, _TIED),
    "gpt_neo": Family(classic.gpt_neo, _TIED),
    "gpt_neox": Family(classic.gpt_neox, {"intermediate_size": 24576}),
    "gpt_oss": Family(
        LlamaLike(GroupedAttention(sinks=True), gpt_oss_mixture),
        _defaults(8, 64, attention_bias=True),
        {"F16": r"norm\.weight$"},
    ),
    "gptj": Family(classic.gptj),
    "granite": Family(_LLAMA),
    "llama": Family(_LLAMA),
    "llama4_text": Family(LlamaLike(feed_forward=llama4_mixture), _defaults(8, 128)),
    "ministral3": Family(LlamaLike(_NO_BIAS), _defaults(8, 128)),
    "mistral": Family(LlamaLike(_NO_BIAS), _defaults(8)),
    "mixtral": Family(LlamaLike(_NO_BIAS, mixtral_mixture), _defaults(8)),
    "mpt": Family(classic.mpt, _TIED),
    "olmo2": Family(_OLMO),
    "olmo3": Family(_OLMO),
    "opt": Family(classic.opt, {**_TIED, "ffn_dim": 3072}),
    "phi": Family(_PHI),
    "phi3": Family(LlamaLike(replace(_NO_BIAS, fused=True), FUSED_MLP)),
    "qwen2": Family(LlamaLike(replace(_NO_BIAS, qkv_bias=True)), _defaults(32)),
    "qwen2_moe": Family(
        LlamaLike(replace(_NO_BIAS, qkv_bias="qkv_bias"), QwenMixture(shared_expert=True)),
        _defaults(16, qkv_bias=True),
    ),
    "qwen3": Family(LlamaLike(_QK_NORM), _defaults(32, 128)),
    "qwen3_5_moe_text": Family(
        LlamaLike(hybrid_attention, QwenMixture(shared_expert=True), prediction_layers=True),
        _defaults(2, 256),
    ),
    "qwen3_5_text": Family(LlamaLike(hybrid_attention, prediction_layers=True), _defaults(4, 256)),
    "qwen3_moe": Family(LlamaLike(_QK_NORM, QwenMixture(shared_expert=False)), _defaults(4)),
    "smollm3": Family(_LLAMA, _defaults(4, **_TIED)),
    "starcoder2": Family(_STARCODER2, _defaults(2, use_bias=True, **_TIED)),
    "t5": Family(t5, never_rounded={"F16": r"\.wo\.weight$"}),
}

_PROJECTOR = {"multi_modal_projector.": "multi_modal_projector."}
_QWEN_VISION = Multimodal(
    "qwen3_5_text", {"visual.": "model.visual."}, text_prefix="", text_body="model.language_model"
)

MULTIMODAL: dict[str, Multimodal] = {
    "gemma3": Multimodal(
        "gemma3_text", {"vision_tower.": "vision_tower.vision_model.", **_PROJECTOR}, tied=True
    ),
    "llama4": Multimodal("llama4_text", {"vision_model.": "vision_model.", **_PROJECTOR}),
    "mistral3": Multimodal("mistral", {"vision_tower.": "vision_tower.", **_PROJECTOR}, tied=True),
    "qwen3_5": _QWEN_VISION,
    "qwen3_5_moe": replace(_QWEN_VISION, text_type="qwen3_5_moe_text"),
}
