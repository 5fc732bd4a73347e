"""transformers' continuous batching, on a replica's ranks."""

import os
from functools import cache
from unittest import mock

import psutil
import pytest
import torch
import transformers

import shardprep
from support.models import plain_model, tokens_of
from support.ranks import rank

pytestmark = pytest.mark.gpu

PROMPTS = [[5, 6, 7], [8, 9], [10, 11, 12, 13, 14]]


def settings(**options):
    return {
        "generation_config": transformers.GenerationConfig(
            max_new_tokens=6, eos_token_id=-1, **options
        ),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(
            num_blocks=16, max_batch_tokens=64
        ),
    }


def batch_of(model, **options):
    torch.manual_seed(rank())
    results = model.generate_batch(PROMPTS, progress_bar=False, **settings(**options)).values()
    return [result.error or result.generated_tokens for result in results]


def greedy_and_sampled(folder):
    model = shardprep.load(folder).module
    return batch_of(model, do_sample=False), batch_of(model, do_sample=True), tokens_of(model)


@cache
def in_plain(folder):
    """On the ranks' device, since a GPU draws other random numbers."""
    model = plain_model(folder).to("cuda" if torch.cuda.is_available() else "cpu")
    return batch_of(model, do_sample=False), batch_of(model, do_sample=True), tokens_of(model)


@pytest.mark.parametrize(
    ("name", "tp"), [pytest.param("llama", 2, marks=pytest.mark.oldest), ("llama_odd", 3)]
)
def test_the_same_tokens_as_transformers(name, tp, ranks, tiny, tiny_shards):
    expected = in_plain(tiny(name))
    assert [len(tokens) for tokens in expected[1]] == [6] * 3 and expected[0] != expected[1]
    assert ranks(tp).run(greedy_and_sampled, tiny_shards(name, tp)) == [expected] * tp


def test_each_replica_samples_by_itself(ranks, tiny, tiny_shards):
    greedy, sampled, _ = zip(
        *ranks(4).run(greedy_and_sampled, tiny_shards("llama", 2)), strict=True
    )
    expected = in_plain(tiny("llama"))
    assert greedy == (expected[0],) * 4
    assert expected[1] == sampled[0] == sampled[1] != sampled[2] == sampled[3]


def failing_on_rank_one(folder):
    def fail(module, args):
        if rank() == 1 and args[0].shape[1] == len(PROMPTS):  # the first decoding step
            raise torch.OutOfMemoryError("the trap")

    model = shardprep.load(folder).module
    with model.model.layers[1].mlp.register_forward_pre_hook(fail):
        errors = batch_of(model, do_sample=False)
    return errors, batch_of(model, do_sample=False)


def test_a_failure_on_one_rank_fails_the_requests_on_all(ranks, tiny, tiny_shards):
    expected = in_plain(tiny("llama"))[0]
    for errors, afterwards in ranks(2).run(failing_on_rank_one, tiny_shards("llama", 2)):
        assert ["the trap" in error for error in errors] == [True] * 3 and afterwards == expected


def with_no_size_given(folder):
    model, options = shardprep.load(folder).module, settings(do_sample=False)
    del options["continuous_batching_config"]
    with mock.patch.dict(os.environ, SHARDPREP_FREE_MEMORY="2GB"):
        manager = model.init_continuous_batching(**options)
        taken = (
            manager.continuous_batching_config.max_memory_percent * psutil.virtual_memory().total
        )
        assert round(taken) == 500_000_000
        results = model.generate_batch(PROMPTS, progress_bar=False, **options)
    return [result.generated_tokens for result in results.values()]


@pytest.mark.skipif(torch.cuda.is_available(), reason="each GPU has its own memory")
def test_on_the_cpu_the_ranks_caches_share_the_host(ranks, tiny, tiny_shards):
    expected = in_plain(tiny("llama"))[0]
    assert ranks(2).run(with_no_size_given, tiny_shards("llama", 2)) == [expected] * 2


def beside_a_manager(folder):
    model = shardprep.load(folder).module
    with model.continuous_batching_context_manager(**settings(do_sample=False)) as manager:
        with pytest.raises(shardprep.ShardprepError, match="manager is running"):
            tokens_of(model)
        manager.add_request(PROMPTS[0])
        result = manager.get_result(timeout=60)
    return result.generated_tokens, tokens_of(model)


def test_a_running_manager_has_the_ranks_to_itself(ranks, tiny, tiny_shards):
    greedy, _, tokens = in_plain(tiny("llama"))
    assert ranks(2).run(beside_a_manager, tiny_shards("llama", 2)) == [(greedy[0], tokens)] * 2
