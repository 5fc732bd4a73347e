"""The large types with counts of heads, groups and experts that no tiny config has."""

from random import Random

import pytest

import shardprep
from support.comparing import assert_matches
from support.flips import sample
from support.models import assert_same_tensors, plain_model, save_model
from support.tiny.uneven import uneven
from support.tiny_configs import TINY_CONFIGS

LARGE = (
    *("deepseek_v2", "deepseek_v32", "deepseek_v4", "glm_moe_dsa", "glm4_moe_lite", "kimi_k25"),
    *("minimax_m2", "qwen3_next", "nemotron_h", "gemma4", "gemma4_text", "mimo_v2_flash"),
    *("step3p7", "phimoe", "exaone", "exaone4", "falcon_h1", "qwen2_5_vl", "qwen3_vl_moe"),
    "mllama",
)
CASES = [(name, tp, seed) for seed in range(3) for tp in (2, 3) for name in LARGE]


@pytest.mark.parametrize(("name", "tp", "seed"), sample(CASES, 3))
def test_a_random_geometry(name, tp, seed, ranks, tmp_path):
    values = uneven(TINY_CONFIGS[name], Random(f"{name} {tp} {seed}"), tp)
    source = save_model(tmp_path / "source", name, **values)
    assert_matches(ranks(tp), source, shards := shardprep.split(source, tp, tmp_path / "shards"))
    merged = shardprep.merge(shards, tmp_path / "merged")
    assert_same_tensors(plain_model(merged).state_dict(), plain_model(source).state_dict())
