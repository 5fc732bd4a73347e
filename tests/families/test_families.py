"""A type of each kind at other sizes and precisions, and a few with their real weights."""

import re
from functools import cache
from itertools import cycle

import pytest
import torch
from huggingface_hub import snapshot_download

import shardprep
from shardprep import families
from shardprep.families.configs.config import LOADS_AS
from support.comparing import assert_matches, expected_outputs
from support.flips import these_or_all
from support.models import (
    logits_of,
    plain_model,
    typical_error,
)
from support.processes import ROOT
from support.ranks import ROUTES, load_engine, outputs_of
from support.tiny_configs import TINY_CONFIGS

# Rounding each rank's partial sum adds a little to the error that half precision has anyway.
HALF_PRECISION_SLACK = 1.25


@cache
def expected_in_half(folder, dtype):
    model = plain_model(folder, dtype)
    model.set_experts_implementation("eager")  # the default takes only widths of whole words
    return typical_error(logits_of(model), expected_outputs(folder)[0]), tensor_types(model)


def tensor_types(model):
    return {name: t.dtype for name, t in [*model.state_dict().items(), *model.named_buffers()]}


def outputs_in_half(route, shards, dtype):
    model = load_engine(route, shards, dtype=dtype).module
    return logits_of(model), tensor_types(model)


def assert_as_close_in_half(launch, source, shards, route, dtype):
    error, types = expected_in_half(source, dtype)
    for logits, rank_types in launch.run(outputs_in_half, route, shards, dtype):
        assert typical_error(logits, expected_outputs(source)[0]) < HALF_PRECISION_SLACK * error
        assert rank_types == types


# Between them they have every way of dealing heads, and every layer that the runtime swaps in.
OF_EACH_KIND = (
    *("llama_odd", "phi3", "olmo3", "falcon40", "bloom_six_heads", "codegen", "t5_gated"),
    *("gpt_oss", "minimax_m2", "mimo_v2_flash", "deepseek_v32", "deepseek_v4", "llama4"),
    *("falcon_h1", "qwen3_next", "gemma4"),
)


# On four ranks they share three groups unevenly, two evenly, and those of a mixer.
SHARING = ("llama_odd", "falcon40", "deepseek_v4", "falcon_h1")
WAYS = list(zip((2, 3), ROUTES, strict=True))


@pytest.mark.parametrize("name", these_or_all(SHARING, TINY_CONFIGS))
def test_four_ranks(name, ranks, tiny, tiny_shards):
    assert_matches(ranks(4), tiny(name), tiny_shards(name, 4))


@pytest.mark.parametrize(
    ("tp", "route", "name"),
    these_or_all(
        [(*way, name) for way, name in zip(cycle(WAYS), OF_EACH_KIND)]
        + [(*WAYS[1], "qwen3_next")],  # the first to suffer if a sum is rounded more than once
        [(*way, name) for way in WAYS for name in TINY_CONFIGS],
    ),
)
def test_bfloat16(name, tp, route, ranks, tiny, tiny_shards):
    assert_as_close_in_half(ranks(tp), tiny(name), tiny_shards(name, tp), route, torch.bfloat16)


def sum_in_half(shards, terms):
    from shardprep.parallel.model.layers import summed

    group = shardprep.Shards(shards)._group
    return summed(torch.tensor([terms[group.rank]] * 64, dtype=torch.bfloat16), group).tolist()


def test_a_sum_over_ranks_is_rounded_once(ranks, tiny_shards):
    """In bfloat16, 256 + 1 is 256."""
    for terms in ((256, 1, 1), (1, 256, 1), (1, 1, 256)):
        assert ranks(3).run(sum_in_half, tiny_shards("qwen3_next", 3), terms) == [[258] * 64] * 3


@pytest.mark.parametrize("name", ["opt", "opt350", "llama", "mixtral", "gpt2", "t5_gated"])
def test_one_rank(name, ranks, tiny, tiny_shards):
    assert_matches(ranks(1), tiny(name), tiny_shards(name, 1))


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
            assert typical_error(logits, expected_outputs(tiny(name))[0]) < 0.005


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("repo", "tp"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 3),
        ("openai-community/gpt2", 2),
        ("EleutherAI/pythia-70m", 2),
        ("google/flan-t5-small", 2),
    ],
)
def test_real_model(repo, tp, ranks, tmp_path):
    source = snapshot_download(repo, allow_patterns=["*config.json", "model.safetensors"])
    assert_matches(ranks(tp), source, shardprep.split(repo, tp, tmp_path, dtype="float32"), 1e-4)


def test_every_supported_type_is_tested_and_documented():
    tested = {config["model_type"] for config in TINY_CONFIGS.values()} | set(LOADS_AS)
    table = (ROOT / "docs/models.md").read_text().partition("\n## ")[0]
    rows = re.findall(r"^\|.*?\| (`.*?) \|", table, re.MULTILINE)
    documented = {name for row in rows for name in re.findall(r"`(\w+)`", row)}
    assert tested == documented == set(families.SUPPORTED)
