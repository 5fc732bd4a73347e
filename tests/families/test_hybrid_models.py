"""What only layers with a state have: their variants, their caches and their kernels."""

import inspect
from unittest import mock

import pytest
import torch

import shardprep
from support.comparing import assert_right
from support.flips import these_or_all
from support.models import (
    logits_of,
    on_device,
    plain_model,
    prompts,
    read_tensors,
    relative_error,
    tokens_of,
    write_checkpoint,
)
from support.ranks import load_engine, outputs_of
from support.tiny.hybrid import HYBRID
from support.tiny.multimodal import MULTIMODAL


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("nemotron_h", {"hybrid_override_pattern": "M*-", "n_groups": 1, "use_conv_bias": False}),
        ("nemotron_h", {"hybrid_override_pattern": "ME*", "n_groups": 5, "moe_latent_size": None}),
        ("falcon_h1", {"mamba_norm_before_gate": False, "mamba_n_groups": 1}),
        ("falcon_h1", {"mamba_rms_norm": False, "mamba_d_ssm": None, "mamba_proj_bias": True}),
        ("granitemoehybrid", {"num_local_experts": 0, "position_embedding_type": "rope"}),
        ("qwen3_next", {"linear_num_key_heads": 5}),
    ],
    ids=str,
)
def test_variants(name, changes, tiny, ranks, tmp_path):
    source = tiny(name, **changes)
    assert_right(ranks(3), source, shardprep.split(source, 3, tmp_path))


@pytest.mark.oldest
def test_falcon_h1_keeps_the_rows_of_a_batch_apart(tiny, tiny_shards, ranks):
    plain = plain_model(tiny("falcon_h1"))
    inputs, options = prompts(plain.config), {"max_new_tokens": 6, "pad_token_id": 0}
    rows = [{key: value[row : row + 1] for key, value in inputs.items()} for row in (0, 1)]
    alone = [plain.generate(**row, **options)[0].tolist() for row in rows]
    for _, tokens in ranks(2).run(outputs_of, "load", tiny_shards("falcon_h1", 2)):
        assert tokens == alone


WAYS = [
    {"cache_implementation": "static", "disable_compile": True},
    {"cache_implementation": "static", "disable_compile": True, "prefill_chunk_size": 16},
    {"num_beams": 2},
]


def tokens_every_way(model):
    """With the error in place of the tokens, where transformers has no such way for a model."""
    results = []
    for options in WAYS:
        try:
            results.append(tokens_of(model, max_new_tokens=3, **options))
        except Exception as error:
            results.append(type(error).__name__)
    return results


def rank_tokens_every_way(shards):
    return tokens_every_way(load_engine("load", shards).module)


@pytest.mark.parametrize(
    "name",
    these_or_all(("nemotron_h", "qwen3_next", "lfm2", "mllama"), HYBRID | MULTIMODAL),
)
def test_static_caches_and_beams(name, tiny, tiny_shards, ranks):
    expected = tokens_every_way(plain_model(tiny(name)))
    assert any(isinstance(tokens, list) for tokens in expected) or name == "minimax"
    assert ranks(3).run(rank_tokens_every_way, tiny_shards(name, 3)) == [expected] * 3


@torch.no_grad()
def first_state(model):
    cache = model(**on_device(prompts(model.config), model), use_cache=True).past_key_values
    return cache.layers[0].recurrent_states[0].cpu()


def rank_first_state(shards):
    return first_state(load_engine("load", shards).module)


@pytest.mark.parametrize("name", ["nemotron_h", "qwen3_next", "jamba"])
def test_the_state_is_cut_too(name, tiny, tiny_shards, ranks):
    shares = ranks(3).run(rank_first_state, tiny_shards(name, 3))
    assert relative_error(torch.cat(shares, dim=1), first_state(plain_model(tiny(name)))) < 1e-5


def logits_in_training_mode(model):
    """Beside a stand-in for the kernel that does a whole mixer's work, which gives zeros."""

    def kernel(projected, *_, outproj_weight, **__):
        return projected.new_zeros(*projected.shape[:2], len(outproj_weight))

    model.config.use_cache = False
    with mock.patch.object(inspect.getmodule(model), "mamba2_split_conv1d_scan_combined", kernel):
        return logits_of(model.train())


def rank_logits_in_training_mode(shards):
    return logits_in_training_mode(load_engine("load", shards).module)


@pytest.mark.parametrize("name", ["nemotron_h", "falcon_h1"])
def test_no_kernel_bypasses_the_sums(name, tiny, tiny_shards, ranks):
    expected = logits_of(plain := plain_model(tiny(name)))
    assert relative_error(logits_in_training_mode(plain), expected) > 0.01
    for logits in ranks(2).run(rank_logits_in_training_mode, tiny_shards(name, 2)):
        assert relative_error(logits, expected) < 1e-5


def test_minimax_with_no_decay_tables(tiny, ranks, tmp_path):
    stored = read_tensors(tiny("minimax"))
    kept = {n: t for n, t in stored.items() if not n.endswith(("_decay", "slope_rate"))}
    assert len(kept) == len(stored) - 4
    source = write_checkpoint(tmp_path / "source", tiny("minimax"), kept)
    assert_right(ranks(3), tiny("minimax"), shardprep.split(source, 3, tmp_path / "shards"))


@pytest.mark.parametrize(
    "name", these_or_all(("falcon_h1", "jamba", "gemma4"), HYBRID | MULTIMODAL)
)
def test_int8_runs_as_its_merge_does(name, tiny_shards, ranks, tmp_path):
    """Their mixers take some weights in hand, and don't call the linear that has them."""
    shards = tiny_shards(name, 3, quantize="int8")
    assert_right(ranks(3), shardprep.merge(shards, tmp_path, dtype="float32"), shards)
