"""Only a known reason drops the server to one request at a time, and then on every rank."""

import pytest
import torch

from shardprep import ShardprepError
from support.batching import served
from support.models import random_model
from support.ranks import rank


def raising(error, nth):
    """A hook for the nth forward pass: the first is the trace, and the third a paged step."""
    passes = iter(range(1, 100))

    def hook(*_):
        if next(passes) == nth:
            raise error

    return hook


@pytest.mark.parametrize("nth", [1, 3])
@pytest.mark.parametrize("kind", [TypeError, RuntimeError])
def test_a_bug_is_raised(kind, nth):
    model = random_model("llama")
    model.register_forward_hook(raising(kind("a bug"), nth))
    with pytest.raises(kind, match="a bug"):
        served(model, [])


def test_too_little_memory_names_the_flag():
    model = random_model("llama")
    model.register_forward_hook(raising(torch.OutOfMemoryError(), 3))
    with pytest.raises(ShardprepError, match="--cache-tokens"):
        served(model, [])


@pytest.mark.gpu
def test_a_mask_that_looks_up_each_token_is_refused_and_harms_no_gpu():
    model = random_model("gemma4_unified").to("cuda" if torch.cuda.is_available() else "cpu")
    assert "because its mask is neither causal" in served(model, [])[0]
    assert torch.ones(2, device=model.device).sum() == 2


def with_a_fault_on_rank_one(folder, is_known):
    from shardprep.decode.support import Unsupported
    from shardprep.engines.deepspeed.shards import Shards, engine_of

    shards = Shards(folder)
    model = engine_of(shards).module
    if rank() == 1:
        model.register_forward_hook(raising(Unsupported("so") if is_known else KeyError("bug"), 1))
    try:
        return served(model, [], shards._world)[0]
    except Exception as error:
        return repr(error)


def test_ranks_fall_back_or_fail_together(ranks, tiny_shards):
    methods = ranks(2).run(with_a_fault_on_rank_one, tiny_shards("llama", 2), True)
    assert methods == ["one request at a time through generate, because so"] * 2
    first, second = ranks(2).run(with_a_fault_on_rank_one, tiny_shards("llama", 2), False)
    assert "Rank 1: KeyError" in first and second == "KeyError('bug')"
