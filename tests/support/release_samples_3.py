"""Writes the samples of what format 3 adds. It was run once, with the release that introduced it:

PYTHONPATH=tests:tests/encodings python -m support.release_samples_3 tests/released/format-3
"""

import sys
from pathlib import Path

import peft
import test_inverse_scales
import test_other_tools
import torch

from support.engines.plugin_cases import _with_prediction_layer
from support.models import plain_model, read_tensors, save_model, write_checkpoint
from support.quantized import quantize
from support.release_samples_2 import ENGINES, MIXTURE, narrowed, write
from support.tiny_configs import TINY_CONFIGS

# Between them, they have each building block that the earlier formats' types lack.
TYPES = ("minimax_m3_vl_text", "axk2", "hy_v4", "inkling_text", "qwen4_moe")
TOOLS = ("AutoRound", "Quark uint4", "torchao FP8")
_DENSE = {key: MIXTURE[key] for key in ("hidden_size", "num_hidden_layers", "vocab_size")}


def _samples(scratch):
    def tiny(name, **changes):
        return save_model(scratch / name, name, torch.bfloat16, **changes)

    for name in TYPES:
        yield name, (source := tiny(name, **narrowed(TINY_CONFIGS[name]))), {}, source
    sizes = narrowed(TINY_CONFIGS["apertus1p5_text"]) | {"output_vocab_size": 19}
    yield "apertus1p5_text", (source := tiny("apertus1p5_text", **sizes)), {}, source
    source = tiny("glm4_moe", **narrowed(TINY_CONFIGS["glm4_moe"]), num_nextn_predict_layers=1)
    tensors = _with_prediction_layer(read_tensors(source))
    yield "prediction-layer", write_checkpoint(scratch / "predicting", source, tensors), {}, source

    dense = tiny("llama", **_DENSE, intermediate_size=128)
    for tool in TOOLS:
        packer, settings, _ = test_other_tools.SAVES[tool]
        source, exact = test_other_tools.save(dense, scratch / tool, packer, settings)
        yield tool.lower().replace(" ", "-"), source, {}, exact
    source, exact = test_inverse_scales.made(dense, scratch / "inverse", "row")
    yield "inverse-scales", source, {}, exact
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(plain_model(dense), lora).save_pretrained(scratch / "lora")
    yield "adapter", dense, {"adapter": scratch / "lora"}, None

    mixture = tiny("qwen3_moe", **MIXTURE)
    for engine in ENGINES:
        yield engine, mixture, {"layout": engine}, mixture
    yield "compressed", mixture, {"compress": True, "max_part_size": "60kB"}, mixture
    yield "compressed-float32", mixture, {"compress": True, "dtype": "float32"}, mixture
    yield "compressed-fp8", mixture, {"compress": True, "quantize": "fp8"}, None
    source, exact = quantize(mixture, scratch / "awq", "awq")
    yield "compressed-awq", source, {"compress": True}, exact


if __name__ == "__main__":
    write(Path(sys.argv[1]), _samples)
