"""vLLM's layout. tests/check_engines.py proves each row against its loader."""

from collections.abc import Mapping
from functools import partial

from shardprep.base.dtypes import FLOATS
from shardprep.geometry.plan import Plan
from shardprep.layouts.engines.entries import key_of
from shardprep.layouts.engines.model import DEEPSEEK_ROUTING, EMBEDDING, HEAD, Model, Scalar
from shardprep.layouts.engines.quantized import as_vllm_reads_it, kind_of
from shardprep.layouts.engines.sharded_state import ShardedState
from shardprep.layouts.layout import Contents

_always_tied = partial(Model, tied_as=EMBEDDING, may_be_untied=False)
_quantized = partial(Model, quantized=True)
_SHARED = "mlp.experts._shared_experts._layer."
_ROUTER = {r"mlp\.gate\.": "mlp.experts.gate."}
_SHARED_EXPERTS = {r"mlp\.shared_experts\.": _SHARED}
_LATENT = {
    r"self_attn\.(q_a_layernorm|q_b_proj|q_proj|o_proj)\.": r"self_attn.mla_attn.\1.",
    r"self_attn\.attn\.": "self_attn.mla_attn.mla_attn.",
}
# As its Transformers backend has it, the only one that is in every release.
_QWEN2_SHARED = {
    r"mlp\.shared_expert_gate\.": f"{_SHARED}gate.",
    r"mlp\.shared_expert\.": f"{_SHARED}shared_experts.",
}
_GLM_BIAS = {r"mlp\.gate\.e_score": "mlp.experts.routed_experts.e_score"}
_GPT_OSS = {
    "embed_tokens": "embedding",
    "self_attn": "attn",
    "gate_up_proj_bias": "w13_bias",
    "down_proj_bias": "w2_bias",
}
_EXPERT_GRAIN = 128  # some GPUs' kernels pad a rank's share of an expert to this

_OUTPUT_BIAS = r"o_proj\.bias"

_MODELS = {
    "cohere": _always_tied("CohereForCausalLM", unproved=r"\.bias|_norm\."),
    "cohere2": _always_tied("Cohere2ForCausalLM", unproved=r"\.bias"),
    "deepseek_v3": _quantized(
        "DeepseekV3ForCausalLM",
        tied_as=None,
        renames=_ROUTER | _SHARED_EXPERTS | _LATENT,
        unproved=_OUTPUT_BIAS,
        config=DEEPSEEK_ROUTING,
    ),
    "gemma": Model("GemmaForCausalLM", unproved=_OUTPUT_BIAS),
    "gemma2": _always_tied("Gemma2ForCausalLM", quantized=True),
    "gemma3": Model(
        "Gemma3ForConditionalGeneration", tied_as=f"language_model.{HEAD}", unproved=r"\.head\."
    ),
    "gemma3_text": _quantized("Gemma3ForCausalLM"),
    "glm4": Model("Glm4ForCausalLM"),
    "glm4_moe": _quantized("Glm4MoeForCausalLM", tied_as=None, renames=_GLM_BIAS | _SHARED_EXPERTS),
    "gpt_oss": Model(
        "GptOssForCausalLM",
        tied_as=None,
        renames=_GPT_OSS,
        transposed=r"experts\.\w+_proj$",
        needs="o_proj.bias",
        repeats_heads=False,
    ),
    "granite": _quantized("GraniteForCausalLM"),
    "llama": _quantized("LlamaForCausalLM"),
    "ministral": Model("MinistralForCausalLM"),
    "ministral3": Model("Ministral3ForCausalLM"),
    "mistral": _quantized("MistralForCausalLM"),
    "mixtral": _quantized("MixtralForCausalLM"),
    # 0.31 builds it as a Llama. Newer releases cut gate_up_proj otherwise, in the same shape.
    "phi3": Model("Phi3ForCausalLM", built_as="MistralForCausalLM"),
    "qwen2": _quantized("Qwen2ForCausalLM"),
    "qwen2_moe": Model("Qwen2MoeForCausalLM", renames=_ROUTER | _QWEN2_SHARED),
    "qwen3": _quantized("Qwen3ForCausalLM", unproved=_OUTPUT_BIAS),
    "qwen3_moe": _quantized(
        "Qwen3MoeForCausalLM", renames=_ROUTER, unproved=_OUTPUT_BIAS, exceeds_experts=False
    ),
    "smollm3": Model("SmolLM3ForCausalLM"),
    "starcoder2": Model("Starcoder2ForCausalLM"),
}


class Vllm(ShardedState):
    name, options, engine, serve = "vllm", ("vllm", "safetensors"), "vLLM", "vllm serve"
    models = _MODELS
    renames = {r"experts\.(w13|w2)_": r"experts.routed_experts.\1_"}  # noqa: RUF012
    attention_scalars = {f"attn._{of}_scale": Scalar(1) for of in ("q", "k", "v", "prob")}  # noqa: RUF012

    def keep_codes(self, contents: Contents) -> tuple[Contents, Mapping[str, Scalar]]:
        kind = kind_of(contents)
        return as_vllm_reads_it(contents), kind.attention

    def settings(self, plan: Plan) -> dict[str, str]:
        settings = {}
        for entry in plan.entries:
            key, share = key_of(entry.name), entry.pieces(plan.tp).shapes[0]
            if f"{_SHARED}gate." in key:
                settings["model-impl"] = "transformers"
            elif key.endswith("w2_weight") and entry.dtype in FLOATS and share[-1] % _EXPERT_GRAIN:
                # It pads nothing. No kernel pads FP8 before loading, and Triton's needs Ada for it.
                settings["moe-backend"] = "triton"
        return settings


VLLM = Vllm()
