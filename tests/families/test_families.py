"""Every supported model type against plain transformers, in real DeepSpeed ranks."""

import re
from functools import cache

import pytest
import torch
from huggingface_hub import snapshot_download

import shardprep
from shardprep import families
from shardprep.families.configs.config import LOADS_AS
from support.flips import these_or_all
from support.models import (
    assert_same_tensors,
    logits_of,
    plain_model,
    rank_files,
    relative_error,
    tokens_of,
    typical_error,
)
from support.processes import ROOT
from support.ranks import ROUTES, load_engine, outputs_of
from support.tiny_configs import TINY_CONFIGS

# Rounding each rank's partial sum adds a little to the error that half precision has anyway.
HALF_PRECISION_SLACK = 1.25


@cache
def expected(folder):
    model = plain_model(folder)
    return logits_of(model), tokens_of(model)


@cache
def expected_in_half(folder, dtype):
    model = plain_model(folder, dtype)
    return typical_error(logits_of(model), expected(folder)[0]), tensor_types(model)


def tensor_types(model):
    return {name: t.dtype for name, t in [*model.state_dict().items(), *model.named_buffers()]}


def outputs_in_half(route, shards, dtype):
    model = load_engine(route, shards, dtype=dtype).module
    return logits_of(model), tensor_types(model)


def assert_matches(launch, source, shards, tolerance):
    logits, tokens = expected(source)
    for route in ROUTES:
        for rank_logits, rank_tokens in launch.run(outputs_of, route, shards):
            assert relative_error(rank_logits, logits) < tolerance, route
            assert rank_tokens == tokens, route


def assert_as_close_in_half(launch, source, shards, route, dtype):
    error, types = expected_in_half(source, dtype)
    for logits, rank_types in launch.run(outputs_in_half, route, shards, dtype):
        assert typical_error(logits, expected(source)[0]) < HALF_PRECISION_SLACK * error
        assert rank_types == types


ON_OLDEST = {"opt", "llama", "phi3", "mixtral", "bloom", "mpt", "falcon_rw", "t5", "gemma3"}
ON_OLDEST |= {"deepseek_v4", "glm_moe_dsa"}


@pytest.mark.parametrize(
    ("tp", "name"),
    [
        pytest.param(tp, name, marks=[pytest.mark.oldest] * (tp == 2 and name in ON_OLDEST))
        for tp in (2, 3)
        for name in TINY_CONFIGS
    ],
)
def test_matches_transformers(name, tp, ranks, tiny, tiny_shards):
    assert_matches(ranks(tp), tiny(name), tiny_shards(name, tp), 1e-5)


# Between them they have every way of dealing heads, and every layer that the runtime swaps in.
OF_EACH_KIND = (
    *("llama_odd", "phi3", "olmo3", "falcon40", "bloom_six_heads", "codegen", "t5_gated"),
    *("gpt_oss", "minimax_m2", "mimo_v2_flash", "deepseek_v32", "deepseek_v4", "llama4"),
    *("falcon_h1", "qwen3_next", "gemma4"),
)


@pytest.mark.parametrize("name", these_or_all(OF_EACH_KIND, TINY_CONFIGS))
def test_four_ranks(name, ranks, tiny, tiny_shards):
    assert_matches(ranks(4), tiny(name), tiny_shards(name, 4), 1e-5)


@pytest.mark.parametrize("name", these_or_all(OF_EACH_KIND, TINY_CONFIGS))
@pytest.mark.parametrize(("tp", "route"), list(zip((2, 3), ROUTES, strict=True)))
def test_bfloat16(name, tp, route, ranks, tiny, tiny_shards):
    assert_as_close_in_half(ranks(tp), tiny(name), tiny_shards(name, tp), route, torch.bfloat16)


@pytest.mark.parametrize("name", ["opt", "opt350", "llama", "mixtral", "gpt2", "t5_gated"])
def test_one_rank(name, ranks, tiny, tiny_shards):
    assert_matches(ranks(1), tiny(name), tiny_shards(name, 1), 1e-5)


def runs_float16():
    import deepspeed

    return torch.float16 in deepspeed.get_accelerator().supported_dtypes()


@pytest.mark.parametrize("name", ["opt", "llama", "t5", "gpt_oss", "deepseek_v3"])
def test_float16(name, ranks, tiny, tiny_shards):
    shards = tiny_shards(name, 2, dtype="float16")
    if all(ranks(2).run(runs_float16)):
        for route in ROUTES:
            assert_as_close_in_half(ranks(2), tiny(name), shards, route, torch.float16)
    else:
        assert "can't run float16" in ranks(2).refusal(outputs_of, "load", shards, dtype="float16")
        for logits, types in ranks(2).run(outputs_in_half, "load", shards, None):
            assert set(types.values()) == {torch.float32}
            assert typical_error(logits, expected(tiny(name))[0]) < 0.005


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("repo", "tp"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 2),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 3),
        ("openai-community/gpt2", 2),
        ("EleutherAI/pythia-70m", 2),
        ("google/flan-t5-small", 2),
    ],
)
def test_real_model(repo, tp, ranks, tmp_path):
    source = snapshot_download(repo, allow_patterns=["*config.json", "model.safetensors"])
    assert_matches(ranks(tp), source, shardprep.split(repo, tp, tmp_path, dtype="float32"), 1e-4)


@pytest.mark.parametrize("name", TINY_CONFIGS)
def test_merge_and_reshard_lose_nothing(name, tiny, tiny_shards, tmp_path):
    merged = shardprep.merge(tiny_shards(name, 2), tmp_path / "merged")
    assert_same_tensors(plain_model(merged).state_dict(), plain_model(tiny(name)).state_dict())
    resharded = shardprep.split(tiny_shards(name, 2), 3, tmp_path / "resharded")
    assert rank_files(resharded) == rank_files(tiny_shards(name, 3))


def test_every_supported_type_is_tested_and_documented():
    tested = {config["model_type"] for config in TINY_CONFIGS.values()} | set(LOADS_AS)
    table = (ROOT / "docs/models.md").read_text().partition("\n## ")[0]
    rows = re.findall(r"^\|.*?\| (`.*?) \|", table, re.MULTILINE)
    documented = {name for row in rows for name in re.findall(r"`(\w+)`", row)}
    assert tested == documented == set(families.SUPPORTED)
