"""SGLang's layout. tests/check_engines.py proves each row against its loader."""

from functools import partial

from shardprep.families.blueprint import Blueprint
from shardprep.geometry.axes import shape_of
from shardprep.geometry.plan import Plan
from shardprep.layouts.engines.entries import key_of
from shardprep.layouts.engines.model import DEEPSEEK_ROUTING, EMBEDDING, HEAD, Model, Scalar
from shardprep.layouts.engines.sharded_state import VOCABULARY_GRAIN, ShardedState


def _normalizer(blueprint: Blueprint) -> dict[str, Scalar]:
    return {"model.normalizer": Scalar(shape_of(blueprint.weights[EMBEDDING].axes)[1] ** 0.5)}


_always_tied = partial(Model, tied_as=EMBEDDING, may_be_untied=False)
_mixture = partial(Model, tied_as=None, exceeds_experts=False)
_gemma3 = partial(Model, may_be_untied=False, whole="embed_tokens")
_GPT_OSS = {"gate_up_proj_bias": "w13_weight_bias", "down_proj_bias": "w2_weight_bias"}
_MLP_BIAS, _DENSE_LAYER = r"down_proj\.bias", r"mlp\.down_proj"

_MODELS = {
    "cohere": _always_tied("CohereForCausalLM", unproved=r"\.bias|_norm\."),
    "cohere2": _always_tied("Cohere2ForCausalLM", unproved=r"\.bias"),
    "deepseek_v3": _mixture(
        "DeepseekV3ForCausalLM",
        renames={"fused_qkv_a_proj": "fused_qkv_a_proj_with_mqa"},
        unproved=r"\.bias",
        config=DEEPSEEK_ROUTING,
    ),
    "gemma2": _always_tied(
        "Gemma2ForCausalLM", config={"hidden_act": "gelu_pytorch_tanh"}, scalars=_normalizer
    ),
    "gemma3": _gemma3(
        "Gemma3ForConditionalGeneration",
        tied_as=f"language_model.{HEAD}",
        renames={r"\.out_proj\.": ".proj."},
        tables="position_embedding",
        unproved=r"\.head\.",
    ),
    "gemma3_text": _gemma3("Gemma3ForCausalLM"),
    "glm4": Model("Glm4ForCausalLM"),
    "glm4_moe": _mixture("Glm4MoeForCausalLM"),
    "gpt_oss": Model(
        "GptOssForCausalLM", tied_as=None, renames=_GPT_OSS, transposed=r"experts\.\w+_proj$"
    ),
    "granite": Model("GraniteForCausalLM", unproved=rf"{_MLP_BIAS}|o_proj\.bias"),
    "llama": Model("LlamaForCausalLM", unproved=_MLP_BIAS),
    "ministral3": Model("Ministral3ForCausalLM"),
    "mistral": Model("MistralForCausalLM"),
    "mixtral": Model("MixtralForCausalLM", tied_as=None),
    "phi3": Model("Phi3ForCausalLM"),
    "qwen2": Model("Qwen2ForCausalLM"),
    "qwen2_moe": _mixture("Qwen2MoeForCausalLM", unproved=_DENSE_LAYER),
    "qwen3": Model("Qwen3ForCausalLM"),
    "qwen3_moe": _mixture("Qwen3MoeForCausalLM", unproved=_DENSE_LAYER),
    "starcoder2": Model("Starcoder2ForCausalLM"),
}


class Sglang(ShardedState):
    name, options, engine = "sglang", ("sglang", "safetensors"), "SGLang"
    serve, models = "python -m sglang.launch_server --model-path", _MODELS
    caution = " Don't set SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED, which does the same to a mixture."

    def padded_vocabulary(self, tokens: int, tp: int) -> int:
        padded = super().padded_vocabulary(tokens, tp)
        return tokens + -tokens % (VOCABULARY_GRAIN * tp) if padded % tp else padded

    def settings(self, plan: Plan) -> dict[str, str]:
        """It copies the files over weights that are in its kernels' form already."""
        settings = {}
        for entry in plan.entries:
            if key_of(entry.name).endswith("w2_weight"):
                settings["moe-runner-backend"] = "triton"  # the others repack or transpose
            elif ".shared_expert" in key_of(entry.name):
                settings["disable-shared-experts-fusion"] = "true"
        return settings


SGLANG = Sglang()
