"""Writes the samples of what format 2 adds. It was run once, with the release that introduced it:

PYTHONPATH=tests python -m support.release_samples_2 tests/released/format-2
"""

import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import shardprep
from support.models import plain_model, save_model
from support.quantized import quantize
from support.release_samples import TP, sample_logits
from support.tiny_configs import TINY_CONFIGS

# Between them, they have each building block that format 1's types lack.
TYPES = (
    *("deepseek_v32", "deepseek_v4", "minimax_m2", "mimo_v2_flash", "phimoe", "granitemoe"),
    *("qwen3_next", "kimi_linear", "nemotron_h", "jamba", "falcon_h1", "lfm2", "gemma4_text"),
    *("exaone", "qwen3_vl_moe", "mllama"),
)
KINDS = (
    *("fp8 block", "modelopt fp8", "modelopt nvfp4", "ct mxfp4"),
    *("awq", "gptq act-order", "ct w4a16 asymmetric", "ct w8a8"),
)
ENGINES = ("vllm", "sglang")
MIXTURE = {
    **{"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32},
    **{"moe_intermediate_size": 64, "num_experts": 2, "num_hidden_layers": 1, "vocab_size": 24},
}


def narrowed(config):
    sizes = {key: narrowed(v) if isinstance(v, dict) else v for key, v in config.items()}
    widths = [key for key, v in sizes.items() if "intermediate_size" in key and type(v) is int]
    return sizes | dict.fromkeys(widths, 16) | {"vocab_size": 24} if widths else sizes


def _samples(scratch):
    """Each one's name, source, options, and the model that it must compute (None: its merge)."""
    for name in TYPES:
        source = save_model(scratch / name, name, torch.bfloat16, **narrowed(TINY_CONFIGS[name]))
        yield name, source, {}, source
    mixture = save_model(scratch / "mixture", "qwen3_moe", torch.bfloat16, **MIXTURE)
    for kind in KINDS:
        source, exact = quantize(mixture, scratch / kind, kind)
        yield kind.replace(" ", "-"), source, {}, exact
    for bits in ("int8", "fp8"):
        yield f"quantize-{bits}", mixture, {"quantize": bits}, None
    for engine in ENGINES:
        yield engine, mixture, {"layout": engine}, mixture


def write(folder, samples):
    logits = {}
    with tempfile.TemporaryDirectory() as scratch:
        for sample, source, options, exact in samples(Path(scratch)):
            shards = shardprep.split(source, TP, folder / sample, **options)
            exact = exact or shardprep.merge(shards, Path(scratch, sample), dtype="float32")
            logits[sample] = sample_logits(plain_model(exact))
    save_file(logits, folder / "logits.safetensors", {"transformers": transformers.__version__})


if __name__ == "__main__":
    write(Path(sys.argv[1]), _samples)
