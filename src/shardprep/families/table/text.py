"""Text models whose every layer has attention."""

from dataclasses import replace
from functools import partial

from shardprep.families.blocks import classic
from shardprep.families.blocks.attention import GroupedAttention, latent_attention
from shardprep.families.blocks.feed_forward import (
    FUSED_MLP,
    Mlp,
    QwenMixture,
    deepseek_mixture,
    gpt_oss_mixture,
    llama4_mixture,
    mixtral_mixture,
)
from shardprep.families.blocks.llama_like import PRE_NORMS, LlamaLike
from shardprep.families.blocks.t5 import t5
from shardprep.families.configs import quirks
from shardprep.families.configs.config import LOADS_AS
from shardprep.families.configs.rotary import Rotary
from shardprep.families.table.family import Family

_classic = partial(Family, token_head="classifier")
_HALF = Rotary(share=0.5)
_PHI3_ROTARY = Rotary(
    share=1, types={"default": "default", **dict.fromkeys(("longrope", "su", "yarn"), "longrope")}
)
_DIVIDES, _WINDOW = quirks.heads_divide_hidden_size, quirks.window_is_switched_on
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
    Mlp(("fc1",), "fc2", bias=True, activation="activation_fn"),
    norms=("input_layernorm",),
    final_norm="final_layernorm",
    norm_bias=True,
    head_bias=True,
)
_STARCODER2 = LlamaLike(
    GroupedAttention("use_bias", "use_bias"),
    Mlp(("c_fc",), "c_proj", "use_bias", activation="act"),
    norm_bias=True,
)
_GLM4_MOE = LlamaLike(
    GroupedAttention(output_bias=False, has_qk_norm="use_qk_norm"),
    deepseek_mixture,
    prediction_layers=True,
)
_ROUTER = dict.fromkeys(("F16", "BF16"), r"\.gate\.(weight|e_score_correction_bias)$")

TEXT: dict[str, Family] = {
    "bloom": _classic(classic.bloom, returns_tuples=True),
    "cohere": Family(_COHERE, checks=(quirks.cohere,)),
    "cohere2": Family(replace(_COHERE, attention=GroupedAttention())),
    "deepseek_v3": Family(
        LlamaLike(latent_attention, deepseek_mixture, prediction_layers=True),
        _ROUTER,
        (quirks.deepseek,),
    ),
    "falcon": _classic(classic.falcon, checks=(quirks.falcon,), returns_tuples=True),
    "gemma": Family(LlamaLike()),
    "gemma2": Family(LlamaLike(norms=_SANDWICH), checks=(_DIVIDES,)),
    "gemma3_text": Family(LlamaLike(_QK_NORM, norms=_SANDWICH), checks=(_DIVIDES, quirks.gemma3)),
    "glm": Family(_GLM, rotary=_HALF),
    "glm4": Family(
        replace(_GLM, norms=(*PRE_NORMS, "post_self_attn_layernorm", "post_mlp_layernorm")),
        rotary=_HALF,
    ),
    "glm4_moe": Family(_GLM4_MOE, _ROUTER, rotary=_HALF),
    "gpt2": _classic(classic.gpt2),
    "gpt_bigcode": _classic(classic.gpt_bigcode),
    "gpt_neo": _classic(classic.gpt_neo, checks=(quirks.gpt_neo,), returns_tuples=True),
    "gpt_neox": _classic(
        classic.gpt_neox,
        rotary=Rotary(0.25, "rotary_pct"),
        aliases={"gpt_neox.": "", "embed_out.": "lm_head."},
    ),
    "gpt_oss": Family(
        LlamaLike(GroupedAttention(sinks=True), gpt_oss_mixture), {"F16": r"norm\.weight$"}
    ),
    "gptj": _classic(classic.gptj, checks=(quirks.gptj,)),
    "granite": Family(_LLAMA),
    "llama": Family(_LLAMA, checks=(_DIVIDES, quirks.llama)),
    "llama4_text": Family(LlamaLike(feed_forward=llama4_mixture)),
    "ministral": Family(LlamaLike(_NO_BIAS)),
    "ministral3": Family(LlamaLike(_NO_BIAS), checks=(quirks.ministral3,)),
    "mistral": Family(LlamaLike(_NO_BIAS)),
    "mixtral": Family(LlamaLike(_NO_BIAS, mixtral_mixture), aliases={"block_sparse_moe.": "mlp."}),
    "mpt": _classic(classic.mpt, returns_tuples=True, context_key="max_seq_len"),
    "olmo2": Family(_OLMO),
    "olmo3": Family(_OLMO),
    "opt": _classic(classic.opt, checks=(quirks.padding_is_a_token,)),
    "phi": Family(_PHI, rotary=_HALF),
    "phi3": Family(LlamaLike(replace(_NO_BIAS, fused=True), FUSED_MLP), rotary=_PHI3_ROTARY),
    "qwen2": Family(LlamaLike(replace(_NO_BIAS, qkv_bias=True)), checks=(_WINDOW,)),
    "qwen2_moe": Family(
        LlamaLike(replace(_NO_BIAS, qkv_bias="qkv_bias"), QwenMixture(shared_expert=True))
    ),
    "qwen3": Family(LlamaLike(_QK_NORM), checks=(_WINDOW,)),
    "qwen3_moe": Family(LlamaLike(_QK_NORM, QwenMixture(shared_expert=False))),
    "smollm3": Family(_LLAMA),
    "starcoder2": Family(_STARCODER2),
    "t5": Family(t5, {"F16": r"\.wo\.weight$"}, (quirks.t5,), token_head="classifier"),
}
TEXT |= {name: TEXT[built_in] for name, built_in in LOADS_AS.items()}
