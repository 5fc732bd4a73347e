"""Which weights of `--quantize` shards vLLM and SGLang hold in 8 bits, for loading and sizing."""

from typing import NamedTuple

from shardprep.encodings.encoding import Target

# A class may reorder or scale a weight as it loads it, and forget the codes or the scales. These
# don't: `tests/check_engines.py --packed` finds in them the values that they make of the floats.
_IN_VLLM = """Cohere2ForCausalLM CohereForCausalLM DeepseekV2ForCausalLM DeepseekV3ForCausalLM
Exaone4ForCausalLM FalconForCausalLM Gemma2ForCausalLM Gemma3ForCausalLM
Gemma3ForConditionalGeneration Gemma4ForConditionalGeneration GemmaForCausalLM Glm4ForCausalLM
Glm4MoeForCausalLM GptOssForCausalLM GraniteForCausalLM KimiK25ForConditionalGeneration
Llama4ForCausalLM Llama4ForConditionalGeneration LlamaForCausalLM MiMoV2FlashForCausalLM
MiniMaxM2ForCausalLM Ministral3ForCausalLM MistralForCausalLM MixtralForCausalLM NemotronForCausalLM
NemotronHForCausalLM Olmo2ForCausalLM Olmo3ForCausalLM OPTForCausalLM Phi3ForCausalLM
PhiMoEForCausalLM Qwen2ForCausalLM Qwen2MoeForCausalLM Qwen3_5ForConditionalGeneration
Qwen3_5MoeForConditionalGeneration Qwen3ForCausalLM Qwen3MoeForCausalLM Qwen3NextForCausalLM
Qwen3VLForConditionalGeneration Qwen3VLMoeForConditionalGeneration Starcoder2ForCausalLM
TransformersForCausalLM"""
_IN_SGLANG = """Gemma2ForCausalLM Gemma3ForCausalLM Glm4ForCausalLM GraniteForCausalLM
LlamaForCausalLM MistralForCausalLM Phi3ForCausalLM Qwen2ForCausalLM Qwen3ForCausalLM
Qwen3MoeForCausalLM"""
_ALWAYS_FLOATS = {
    ".kv_b_proj.": "the attention reads them as floats",
    ".mixer.experts.": "these experts have no gate",
}


def weight_objection(name: str, target: Target) -> str | None:
    """Why both engines take it as floats, in any class."""
    if len(target.shape) != 2 or target.output_axis != 0:
        return "they are stored stacked or transposed"
    return next((reason for part, reason in _ALWAYS_FLOATS.items() if part in name), None)


class Kernels(NamedTuple):
    """An engine's, for 8-bit weights and 16-bit activations. Methods say why one can't be used."""

    classes: frozenset[str]
    experts: tuple[str, ...]  # the values of --quantize
    outputs: int  # a rank's must be a multiple of this
    inputs: int

    def class_objection(self, *architectures: str) -> str | None:
        others = [name for name in architectures if name not in self.classes]
        return f"its {others[0]} is not known to load 8-bit codes rightly" if others else None

    def linear_misfit(self, outputs: int, inputs: int) -> str | None:
        if outputs % self.outputs:
            return f"a rank's outputs are no multiple of {self.outputs}"
        return f"a rank's inputs are no multiple of {self.inputs}" if inputs % self.inputs else None

    def experts_misfit(self, quantize: str, hidden: int, width: int) -> str | None:
        if quantize not in self.experts:
            return f"its kernels for {quantize} experts would round the activations"
        if hidden % 128:
            return "the hidden size is no multiple of 128"
        grain = min(64, self.inputs)
        return f"a rank's share of an expert is no multiple of {grain}" if width % grain else None


VLLM = Kernels(frozenset(_IN_VLLM.split()), ("int8", "fp8"), 1, 16)  # it pads the rest
SGLANG = Kernels(frozenset(_IN_SGLANG.split()), ("int8",), 64, 128)
