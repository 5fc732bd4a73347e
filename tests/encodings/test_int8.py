"""`--quantize int8` and `--quantize fp8`."""

import json
import math
import pydoc_data.topics
import re

import pytest
import torch
import transformers

import shardprep
from support.flips import these_or_all
from support.models import (
    logits_of,
    plain_model,
    rank_files,
    read_tensors,
    relative_error,
    tokens_of,
    typical_error,
)
from support.processes import cli
from support.quantized import LINEARS
from support.ranks import ROUTES, load_engine
from support.tiny_configs import TINY_CONFIGS

ONE_OF_EACH_BUILD = [
    *("llama_mqa", "opt350", "phi3", "gpt2", "bloom", "falcon40", "t5_gated", "olmo2", "gemma3"),
    *("mixtral", "qwen2_moe", "deepseek_v3", "gpt_oss", "llama4_text", "qwen3_5_moe"),
]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def int8_outputs(route, shards, **options):
    model = load_engine(route, shards, **options).module
    logits = logits_of(model)
    return (
        logits,
        tokens_of(model),
        sum(codes.numel() for name, codes in model.named_buffers() if name.endswith(".codes")),
    )


@pytest.mark.parametrize("name", these_or_all(ONE_OF_EACH_BUILD, TINY_CONFIGS))
def test_every_family(name, ranks, tiny, tiny_shards, tmp_path):
    """Exactly the model with rounded weights, which is close to the original."""
    shards = tiny_shards(name, 2, quantize="int8")
    rounded = plain_model(shardprep.merge(shards, tmp_path))
    expected = logits_of(rounded)
    assert 0 < typical_error(expected, logits_of(plain_model(tiny(name)))) < 0.05
    route = ROUTES[list(TINY_CONFIGS).index(name) % 2]
    for rank, (logits, tokens, held) in enumerate(ranks(2).run(int8_outputs, route, shards)):
        assert relative_error(logits, expected) < 1e-5 and tokens == tokens_of(rounded)
        stored = read_tensors(shards / f"rank-0{rank}").values()
        assert held == sum(t.numel() for t in stored if t.dtype == torch.int8) > 0


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ["opt", "gpt2", "llama_odd", "t5"])
def test_in_half_precision(name, route, ranks, tiny, tiny_shards):
    shards = tiny_shards(name, 3, quantize="int8", dtype="bfloat16")
    for logits, _, _ in ranks(3).run(int8_outputs, route, shards):
        assert typical_error(logits, logits_of(plain_model(tiny(name)))) < 0.05


@pytest.mark.parametrize(("name", "axis"), [("llama", 1), ("gpt2", 0)])
def test_values_are_rounded_per_output_channel(name, axis, tiny, tiny_shards):
    stored, source = (
        read_tensors(tiny_shards(name, 1, quantize="int8") / "rank-00"),
        read_tensors(tiny(name)),
    )
    quantized = [key for key in source if stored[f"shard.{key}"].dtype == torch.int8]
    assert len(quantized) == {"llama": 14, "gpt2": 8}[name]
    for key in quantized:
        scales = source[key].abs().amax(axis, keepdim=True) / 127
        assert torch.equal(stored[f"shard.{key}_scale"], scales.flatten())
        assert torch.equal(stored[f"shard.{key}"], (source[key] / scales).round().to(torch.int8))


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen2_moe"])
def test_reshard_verify_and_plan(name, tiny, tiny_shards, tmp_path):
    direct = tiny_shards(name, 3, quantize="int8")
    resharded = shardprep.split(tiny_shards(name, 2, quantize="int8"), 3, tmp_path)
    assert rank_files(resharded) == rank_files(direct)
    shardprep.verify(resharded, source=tiny(name))
    assert (
        shardprep.plan(direct, 3)["options"]
        == shardprep.plan(tiny(name), 3, quantize="int8")["options"]
    )


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "gpt_oss", "llama4_text"])
def test_fp8(name, ranks, tiny, tiny_shards, tmp_path):
    shards = tiny_shards(name, 3, quantize="fp8")
    result = cli("merge", shards, "--output", tmp_path)
    assert "dequantized" in result.stderr
    rounded, original = read_tensors(tmp_path), read_tensors(tiny(name))
    linears = [key for key in original if re.search(r"(proj|c_attn|c_fc|w\d)(\.weight)?$", key)]
    for key in linears:
        inputs = -2 if name == "gpt2" or original[key].ndim == 3 else -1
        scales = original[key].abs().amax(inputs, keepdim=True) / 448
        codes = (original[key] / scales).to(torch.float8_e4m3fn)
        assert torch.equal(rounded[key], codes.float() * scales), key
    for route in ROUTES:
        for logits, _, _ in ranks(3).run(int8_outputs, route, shards):
            assert relative_error(logits, logits_of(plain_model(tmp_path))) < 1e-5
    shardprep.verify(shards, source=tiny(name))


@pytest.mark.parametrize(("quantize", "after_a_cast"), [("int8", ["int8"]), ("fp8", [])])
def test_only_int8_shards_stay_quantized_through_a_cast(quantize, after_a_cast, tiny_shards):
    shards = tiny_shards("mixtral", 2, quantize=quantize)
    assert shardprep.plan(shards, dtype="bfloat16")["encodings"] == after_a_cast


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_linears_and_experts_are_quantized(name, tiny_shards):
    shards = tiny_shards(name, 2, quantize="int8")
    manifest = json.loads((shards / "shardprep.json").read_text())
    linears = [line for key, line in manifest["tensors"].items() if re.search(LINEARS, key)]
    assert {dtype for dtype, *_ in linears} == {"I8"}


def perplexity(model, ids):
    with torch.no_grad():
        windows = ids.view(-1, 1, 512).to(model.device)
        return math.exp(sum(model(window, labels=window).loss for window in windows) / len(windows))


def perplexity_of_shards(shards, ids):
    return perplexity(shardprep.load(shards, dtype="float32").module, ids)


@pytest.mark.downloads
def test_perplexity_of_a_real_model(ranks, tmp_path):
    text = " ".join(pydoc_data.topics.topics[key] for key in ("objects", "execmodel"))
    ids = transformers.AutoTokenizer.from_pretrained(SMOL)(
        " ".join(text.split()), return_tensors="pt"
    )
    ids = ids.input_ids[0, :2048]
    assert len(ids) == 2048
    exact = perplexity(plain_model(SMOL), ids)
    found = []
    for tp, quantize in [(1, "int8"), (3, "int8"), (1, "fp8")]:
        shards = shardprep.split(SMOL, tp, tmp_path / f"{quantize}-{tp}", quantize=quantize)
        found += ranks(tp).run(perplexity_of_shards, shards, ids)
    *found, in_fp8 = found
    print(f"perplexity: float32 {exact:.4f}, int8 at tp 1 and 3 {found}, fp8 {in_fp8:.4f}")
    assert in_fp8 == pytest.approx(exact, rel=0.02)
    assert found[0] == pytest.approx(exact, rel=0.01)
    assert found == pytest.approx([found[0]] * 4, rel=1e-4)
