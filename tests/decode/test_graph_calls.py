"""One model with graphs, through the many ways in which `generate` is called."""

import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from unittest import mock

import pytest
import torch
import transformers
from parallel.test_failing_ranks import PLACES, STEPS, Streamer, Trap, assert_all_left, outcome

from support.graphs import graphs, steps_of, with_and_without
from support.models import relative_error, tokens_of
from support.ranks import rank

pytestmark = pytest.mark.gpu

models = cache(with_and_without)


@pytest.fixture
def run(ranks, tiny_shards):
    return lambda *args, name="llama", **kwargs: ranks(2).run(
        within_graphs, args[0], tiny_shards(name, 2), *args[1:], **kwargs
    )


def within_graphs(function, folder, *args, fresh=False, **kwargs):
    with graphs() as seen:
        return function(seen, *(with_and_without if fresh else models)(folder), *args, **kwargs)


def the_same(seen, graphed, eager, **options):
    results = []
    for model in (graphed, eager):
        torch.manual_seed(0)
        results.append(tokens_of(model, max_new_tokens=8, **options))
    assert results[0] == results[1]
    return seen.replay


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"do_sample": True, "num_return_sequences": 2}, marks=pytest.mark.oldest),
        pytest.param({"num_beams": 2}, marks=pytest.mark.oldest),
        {"guidance_scale": 2},
        {"prefill_chunk_size": 23},
        {"repetition_penalty": 1.5, "output_hidden_states": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_ways_of_decoding(options, run):
    assert min(run(the_same, **options)) > 0


def streamed_and_stopped(seen, graphed, eager):
    def stop_on_rank_one(ids, scores):
        return torch.full((len(ids),), ids.shape[1] >= 28 and rank() == 1, device=ids.device)

    streamed = []
    streamer = Streamer()
    streamer.put = lambda tokens: streamed.append(tokens.tolist())
    tokens = tokens_of(graphed, streamer=streamer, stopping_criteria=[stop_on_rank_one])
    assert tokens == tokens_of(eager, max_new_tokens=4) and seen.replay >= 2
    assert streamed[1:] == [list(step) for step in zip(*tokens, strict=True)][24:]


def test_a_streamer_and_a_stop_on_one_rank(run):
    run(streamed_and_stopped)


def other_sizes(seen, graphed, eager):
    from shardprep.decode import static_cache

    def both(batch, length, steps):
        ids = torch.arange(3, 3 + batch * length, device=eager.device).view(batch, length)
        options = {"max_new_tokens": steps, "min_new_tokens": steps}
        assert torch.equal(graphed.generate(ids, **options), eager.generate(ids, **options))

    sizes = [(3, 33, 3), (1, 12, 24), (2, 1, 3)]
    with mock.patch.object(static_cache, "_LEAST_GROWTH", 16):
        with torch.inference_mode():
            for size in sizes:
                both(*size)
        captures = seen.capture
        for size in sizes:
            both(*size)
    return captures, seen.capture


@pytest.mark.oldest
@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_other_lengths_and_batches_reuse_their_graphs(name, run):
    assert run(other_sizes, name=name, fresh=True) == [(5, 5)] * 2


def many_sizes(seen, graphed, eager):
    from shardprep.decode import generate

    def alive():
        return [
            one
            for one in gc.get_objects()
            if type(one) is generate.StaticStep and one not in earlier
        ]

    earlier = []
    earlier += alive()
    with mock.patch.object(generate, "MOST_GRAPHS", 2):
        for batch in (1, 4, 3, 2, 1):
            graphed.generate(torch.full((batch, 3), 5, device=eager.device), max_new_tokens=2)
    buffers = {step._cache.layers[0].keys.data_ptr() for step in alive()}
    return len(alive()), len(buffers)


def test_graphs_are_few_and_share_one_cache(run):
    assert run(many_sizes, fresh=True) == [(2, 1)] * 2


def a_second_turn(seen, graphed, eager):
    def converse(model):
        past = transformers.DynamicCache(config=model.config)
        ids = torch.arange(3, 23, device=model.device)[None]
        for _ in range(2):
            ids = model.generate(ids, past_key_values=past, max_new_tokens=5, min_new_tokens=5)
            tokens_of(model)  # another call takes the graphs' memory
        return ids.tolist(), torch.cat([layer.keys.flatten() for layer in past.layers])

    (tokens, keys), expected = converse(graphed), converse(eager)
    assert tokens == expected[0] and relative_error(keys, expected[1]) < 1e-5 and seen.replay


@pytest.mark.oldest
def test_the_callers_cache_is_filled_and_stays_its_own(run):
    run(a_second_turn, name="gemma3_text")


def changed_between_calls(seen, graphed, eager):
    tokens_of(graphed)
    for model in (graphed, eager):
        layer = model.model.layers[0]
        layer.mlp.up_proj.weight.mul_(2)
        layer.self_attn.v_proj.weight = torch.nn.Parameter(-layer.self_attn.v_proj.weight, False)
    assert relative_error(steps_of(graphed)[1], steps_of(eager)[1]) < 1e-5
    calls, replays = [], seen.replay
    if rank() == 1:
        graphed.model.norm.register_forward_hook(lambda *_: calls.append(None))
    assert tokens_of(graphed) == tokens_of(eager) and seen.replay == replays
    return len(calls), "model.norm has a hook" in seen.notes.getvalue()


def test_new_weights_and_hooks_are_noticed(run):
    assert run(changed_between_calls, fresh=True) == [(0, False), (6, True)]


def with_traps(seen, graphed, eager, place, error):
    failures = []
    for nth in range(1, PLACES[place][1] + 1):
        options = PLACES[place][0](Trap(1, nth, error)) | {"max_new_tokens": STEPS}
        failures.append(outcome(lambda options=options: tokens_of(graphed, **options)))
    assert tokens_of(graphed) == tokens_of(eager) and seen.replay
    return failures


@pytest.mark.parametrize("place", ["put", "processor", "criterion"])
def test_a_rank_that_raises_between_steps(place, run):
    for outcomes in zip(*run(with_traps, place, KeyboardInterrupt), strict=True):
        assert_all_left(outcomes, 1, "KeyboardInterrupt")


def out_of_memory_in(seen, graphed, eager, method, nth):
    from shardprep.decode.generate import StaticStep

    trap, own = Trap(1, nth, torch.OutOfMemoryError), getattr(StaticStep, method)
    with mock.patch.object(StaticStep, method, lambda *a, **k: trap.spring() or own(*a, **k)):
        failure = outcome(lambda: tokens_of(graphed))
    replays = seen.replay
    assert tokens_of(graphed) == tokens_of(eager) and seen.replay > replays
    return failure, "no memory left" in seen.notes.getvalue()


@pytest.mark.parametrize(("method", "nth"), [("run", 1), ("take", 3)])
def test_a_rank_that_raises_as_the_others_step(method, nth, run):
    failures = [text for text, _ in run(out_of_memory_in, method, nth, fresh=True)]
    assert_all_left(failures, 1, "OutOfMemoryError")


def test_a_rank_with_no_room_for_the_cache(run):
    assert run(out_of_memory_in, "__init__", 1, fresh=True) == [(None, False), (None, True)]


def from_threads(seen, graphed, eager):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda seed: tokens_of(graphed, seed), range(3)))
    assert results == [tokens_of(eager, seed) for seed in range(3)] and seen.replay


def test_threads_take_turns_on_one_rank(ranks, tiny_shards):
    ranks(1).run(within_graphs, from_threads, tiny_shards("llama", 1))


def interrupted(seen, graphed, eager):
    def attempt(turn):
        def start_the_clock():
            if rank() == turn % 2 and not clock:
                clock.append(threading.Timer(turn / 300, os.kill, [os.getpid(), signal.SIGINT]))
                clock[0].start()

        clock, endless = [], {"max_new_tokens": 10**4, "min_new_tokens": 10**4}
        return outcome(lambda: tokens_of(graphed, streamer=Streamer(start_the_clock), **endless))

    expected = tokens_of(graphed)
    failures = [attempt(turn) for turn in range(12)]
    assert tokens_of(graphed) == expected == tokens_of(eager) and seen.replay
    return failures


def test_ctrl_c_at_any_moment(run):
    for turn, outcomes in enumerate(zip(*run(interrupted), strict=True)):
        assert_all_left(outcomes, turn % 2, "KeyboardInterrupt")
