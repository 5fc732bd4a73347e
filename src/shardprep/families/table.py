"""Every supported `model_type`. docs/adding-a-family.md explains an entry."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from shardprep.families import classic, quirks, towers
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
from shardprep.families.rotary import Rotary
from shardprep.families.t5 import t5


@dataclass(frozen=True)
class Family:
    describe: Callable[[Blueprint, Config], None]
    # By target dtype: a pattern for the tensors that transformers refuses to round to it.
    never_rounded: Mapping[str, str] = field(default_factory=dict)
    checks: tuple[Callable[[Config], None], ...] = ()  # beyond those in rules.py
    rotary: Rotary = Rotary()  # noqa: RUF009 (frozen)
    returns_tuples: bool = False  # whether it runs with return_dict off
    token_head: str = "score"  # the module that its token classifier adds
    ignored: tuple[str, ...] = ()  # as in `Blueprint`
    aliases: Mapping[str, str] = field(default_factory=dict)  # as in `Aliases`
    context_key: str = "max_position_embeddings"  # with no such key, the context has no limit


@dataclass(frozen=True)
class Multimodal:
    """A text model, which is cut, beside a vision tower, which is copied."""

    tower: Callable[[Blueprint, Config, Config, int], None]
    vision: Mapping[str, str]  # bare prefix -> its usual spelling
    text_owns_head: bool = False  # then text_config says whether it is tied, not the top level
    text_prefix: str = "language_model."
    text_body: str = "model"
    aliases: Mapping[str, str] = field(default_factory=dict)


_classic = partial(Family, token_head="classifier")
_HALF, _QUARTER = Rotary(share=0.5), Rotary(share=0.25)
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
_QWEN3_5 = LlamaLike(hybrid_attention, prediction_layers=True)

FAMILIES: dict[str, Family] = {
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
    "qwen3_5_moe_text": Family(
        replace(_QWEN3_5, feed_forward=QwenMixture(shared_expert=True, dense_layers=False)),
        rotary=_QUARTER,
        ignored=("visual.",),
    ),
    "qwen3_5_text": Family(_QWEN3_5, rotary=_QUARTER, ignored=("visual.",)),
    "qwen3_moe": Family(LlamaLike(_QK_NORM, QwenMixture(shared_expert=False))),
    "smollm3": Family(_LLAMA),
    "starcoder2": Family(_STARCODER2),
    "t5": Family(t5, {"F16": r"\.wo\.weight$"}, (quirks.t5,), token_head="classifier"),
}

_PROJECTOR = {"multi_modal_projector.": "multi_modal_projector."}
_TOWER = {"vision_tower.vision_model.": "vision_tower."}
_QWEN_VISION = Multimodal(
    towers.qwen_tower,
    {"visual.": "model.visual."},
    text_prefix="",
    text_body="model.language_model",
)

MULTIMODAL: dict[str, Multimodal] = {
    "gemma3": Multimodal(
        towers.gemma3_tower,
        {"vision_tower.": "vision_tower.vision_model.", **_PROJECTOR},
        aliases=_TOWER,
    ),
    "llama4": Multimodal(
        towers.llama4_tower, {"vision_model.": "vision_model.", **_PROJECTOR}, text_owns_head=True
    ),
    "mistral3": Multimodal(
        towers.mistral3_tower, {"vision_tower.": "vision_tower.", **_PROJECTOR}, aliases=_TOWER
    ),
    "qwen3_5": _QWEN_VISION,
    "qwen3_5_moe": _QWEN_VISION,
}
