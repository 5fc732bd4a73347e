"""Whatever one rank raises, and whenever, all leave that call and the next one works."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
import transformers

import shardprep
from support.models import logits_of, on_device, plain_model, prompts, relative_error, tokens_of
from support.ranks import rank

pytestmark = pytest.mark.gpu

STEPS = 3
loaded = cache(lambda folder: shardprep.load(folder).module)  # a failure must leave nothing behind


class Trap:
    """Raises on one rank, the nth time that it is sprung."""

    def __init__(self, culprit, nth, error=ConnectionResetError):
        self.left, self.error = nth if rank() == culprit else -1, error

    def spring(self, result=None):
        self.left -= 1
        if self.left == 0 and self.error is KeyboardInterrupt:
            signal.raise_signal(signal.SIGINT)
        elif self.left == 0:
            raise self.error("the trap")
        return result


class Streamer:
    def __init__(self, put=lambda: None, end=lambda: None):
        self.put, self.end = lambda tokens: put(), end


def never(ids):
    return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)


# For each place: the options that put a trap there, and how often a call of STEPS springs it.
PLACES = {
    "put": (lambda trap: {"streamer": Streamer(put=trap.spring)}, STEPS + 1),
    "end": (lambda trap: {"streamer": Streamer(end=trap.spring)}, 1),
    "processor": (lambda trap: {"logits_processor": [lambda _, s: trap.spring(s)]}, STEPS),
    "criterion": (lambda trap: {"stopping_criteria": [lambda i, _: trap.spring(never(i))]}, STEPS),
    "prefix": (lambda t: {"prefix_allowed_tokens_fn": lambda *_: t.spring([5, 6, 7])}, 2 * STEPS),
}


def outcome(use):
    try:
        use()
    except BaseException as error:
        return f"{type(error).__name__}: {error}"


def assert_all_left(outcomes, culprit, kind):
    for index, text in enumerate(outcomes):
        blame = f"ShardprepError: Rank {culprit} of this replica raised "
        assert text.startswith(kind if index == culprit else blame) and kind in text, outcomes


def with_a_trap(folder, place, culprit, nth, error, **options):
    model, options = loaded(folder), options | PLACES[place][0](Trap(culprit, nth, error))
    return outcome(lambda: tokens_of(model, max_new_tokens=STEPS, **options)), tokens_of(model)


@pytest.mark.parametrize(
    "error", [ConnectionResetError, pytest.param(KeyboardInterrupt, marks=pytest.mark.oldest)]
)
@pytest.mark.parametrize("place", PLACES)
def test_at_every_step(place, error, ranks, tiny, tiny_shards):
    expected = tokens_of(plain_model(tiny("llama")))
    for nth in range(1, PLACES[place][1] + 1):
        results = ranks(2).run(with_a_trap, tiny_shards("llama", 2), place, nth % 2, nth, error)
        assert_all_left([text for text, _ in results], nth % 2, error.__name__)
        assert [tokens for _, tokens in results] == [expected] * 2


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"do_sample": True}, {"guidance_scale": 2}])
@pytest.mark.parametrize("place", ["processor", "criterion"])
def test_in_other_ways_of_decoding(place, options, ranks, tiny, tiny_shards):
    results = ranks(3).run(with_a_trap, tiny_shards("llama", 3), place, 2, 2, SystemExit, **options)
    assert_all_left([text for text, _ in results], 2, "SystemExit")
    assert [tokens for _, tokens in results] == [tokens_of(plain_model(tiny("llama")))] * 3


def with_a_draft(folder, source, place, sharded):
    model = loaded(folder)
    draft = shardprep.load(folder).module if sharded else plain_model(source).to(model.device)
    options = {"assistant_model": draft, "max_new_tokens": 6}
    ids = torch.tensor([[5, 6, 7]], device=model.device)
    failure = outcome(lambda: model.generate(ids, **options, **PLACES[place][0](Trap(1, 2))))
    return failure, model.generate(ids, **options).tolist()


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("place", ["put", "processor"])
def test_with_an_assistant_model(place, sharded, ranks, tiny, tiny_shards):
    results = ranks(2).run(with_a_draft, tiny_shards("llama", 2), tiny("llama"), place, sharded)
    assert_all_left([text for text, _ in results], 1, "ConnectionResetError")
    expected = plain_model(tiny("llama")).generate(torch.tensor([[5, 6, 7]]), max_new_tokens=6)
    assert [tokens for _, tokens in results] == [expected.tolist()] * 2


def within_a_pass(folder, use, traps, error):
    model = loaded(folder)
    path, nth = traps.get(rank(), ("", 0))
    trap = Trap(rank(), nth, error)
    with model.get_submodule(path).register_forward_pre_hook(lambda *_: trap.spring()):
        failure = outcome(lambda: use(model))
    return failure, logits_of(model)


@pytest.mark.parametrize(
    ("name", "use", "traps", "error"),
    [
        ("llama", logits_of, {0: ("model.embed_tokens", 1)}, torch.OutOfMemoryError),
        ("llama", logits_of, {2: ("lm_head", 1)}, torch.OutOfMemoryError),
        ("llama", tokens_of, {1: ("", 2)}, ValueError),
        ("llama", tokens_of, {1: ("model.layers.1.mlp", 6)}, KeyboardInterrupt),
        ("mixtral", tokens_of, {0: ("model.layers.0.mlp", 2), 2: ("lm_head", 2)}, ValueError),
        ("t5", tokens_of, {1: ("encoder.block.1", 1)}, torch.OutOfMemoryError),
    ],
)
def test_halfway_through_a_forward_pass(name, use, traps, error, ranks, tiny, tiny_shards):
    results = ranks(3).run(within_a_pass, tiny_shards(name, 3), use, traps, error)
    for index, (text, logits) in enumerate(results):
        assert error.__name__ in text and text.startswith("Shardprep") == (index not in traps)
        assert relative_error(logits, logits_of(plain_model(tiny(name)))) < 1e-5


def interrupted_anywhere(folder):
    model, failures = loaded(folder), []

    def run(turn):
        def start_the_clock():
            if rank() == turn % 2 and not clock:
                clock.append(threading.Timer(turn / 1500, os.kill, [os.getpid(), signal.SIGINT]))
                clock[0].start()

        clock = []
        tokens_of(
            model, streamer=Streamer(start_the_clock), max_new_tokens=10**4, min_new_tokens=10**4
        )

    for turn in range(30):
        failures.append(outcome(lambda turn=turn: run(turn)))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return failures, tokens_of(model)


def test_ctrl_c_at_any_moment(ranks, tiny, tiny_shards):
    failures, tokens = zip(
        *ranks(2).run(interrupted_anywhere, tiny_shards("llama", 2)), strict=True
    )
    for turn, outcomes in enumerate(zip(*failures, strict=True)):
        assert_all_left(outcomes, turn % 2, "KeyboardInterrupt")
    assert tokens == (tokens_of(plain_model(tiny("llama"))),) * 2


def in_one_replica(folder):
    model, streamer = loaded(folder), Streamer(Trap(2, 3).spring)
    return outcome(lambda: tokens_of(model, streamer=streamer)), tokens_of(model, rank() // 2)


def test_other_replicas_carry_on(ranks, tiny, tiny_shards):
    failures, tokens = zip(*ranks(4).run(in_one_replica, tiny_shards("llama", 2)), strict=True)
    assert failures[:2] == (None, None)
    assert_all_left(failures[2:], 0, "ConnectionResetError")
    assert list(tokens) == [tokens_of(plain_model(tiny("llama")), index // 2) for index in range(4)]


def by_the_clock(folder, where):
    def slow_on_rank_one(ids, scores):
        time.sleep(0.3 * rank())
        return scores

    model, settings = loaded(folder), transformers.GenerationConfig(max_time=0.2, max_new_tokens=5)
    ids = on_device(prompts(model.config), model)["input_ids"]
    if where == "position":
        return model.generate(ids, settings, [slow_on_rank_one]).shape[1]
    criteria = [transformers.MaxTimeCriteria(0.2)]
    return model.generate(ids, None, [slow_on_rank_one], criteria, max_new_tokens=5).shape[1]


@pytest.mark.parametrize("where", ["position", "criterion by position"])
def test_a_clock_stops_all_ranks_however_it_is_passed(where, ranks, tiny_shards):
    assert ranks(2).run(by_the_clock, tiny_shards("llama", 2), where) == [25] * 2


def from_threads(folder, seeds):
    def attempt(seed):
        try:
            return tokens_of(model, seed)
        except shardprep.ShardprepError as error:
            return str(error)

    model = loaded(folder)
    with ThreadPoolExecutor(len(seeds)) as pool:
        return list(pool.map(attempt, seeds)), tokens_of(model)


def test_threads_take_turns(ranks, tiny, tiny_shards):
    plain, shards = plain_model(tiny("llama")), tiny_shards("llama", 2)
    expected = [tokens_of(plain, seed) for seed in range(4)]
    for results, _ in ranks(2).run(from_threads, shards, [0] * 4):
        assert results == [expected[0]] * 4
    # Each rank may wake its threads in another order.
    for results, afterwards in ranks(2).run(from_threads, shards, range(4)):
        assert all(r == e or "same order" in r for r, e in zip(results, expected, strict=True))
        assert afterwards == expected[0]
