"""Continuous batching, against each sequence run alone."""

import pytest
import torch

from shardprep import ShardprepError
from shardprep.decode import startup
from shardprep.server.scheduler import Scheduler
from shardprep.server.wire import SequenceRequest
from support.batching import GREEDY, assert_as_alone, jobs_of, served
from support.models import plain_model, random_model
from support.tiny_configs import TINY_CONFIGS

MUST_BE_PAGED = (
    *("llama", "opt", "gpt2", "gpt_neox", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text"),
    *("phi3", "olmo2", "mixtral", "qwen3_moe", "gpt_oss", "gemma3", "mistral3", "qwen2_5_vl"),
    "qwen2_moe",  # which also makes a mask that it never uses
)


@pytest.mark.parametrize("name", [name for name in TINY_CONFIGS if not name.startswith("t5")])
def test_every_family_answers_as_it_does_alone(name, monkeypatch):
    """With no trial at the start to fall back on, since it sees only short sequences."""
    monkeypatch.setattr(startup, "_prove", lambda *_: None)
    model, jobs = random_model(name), jobs_of([37, 2], 3)
    method, answers = served(model, jobs, step_tokens=24)
    assert "continuous batching" in method or name not in MUST_BE_PAGED, method
    assert_as_alone(model, jobs, answers)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma2", {"attn_logit_softcapping": 0.5, "_attn_implementation": "eager"}),
        ("gemma2", {"attn_logit_softcapping": 0.5, "_attn_implementation": "sdpa"}),
        ("qwen2_moe", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2}),
    ],
)
def test_caps_and_windows(name, changes):
    model, jobs = random_model(name, **changes), jobs_of([40, 3], 4)
    method, answers = served(model, jobs)
    assert "continuous batching" in method
    assert_as_alone(model, jobs, answers)


def test_frequencies_that_depend_on_the_batch_are_not_batched():
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 32, **factors}
    method, _ = served(random_model("phi3", rope_parameters=rope), [])
    assert "through generate, because its rotary frequencies" in method


def test_the_trial_finds_a_model_that_mixes_tokens_outside_attention():
    model, jobs = random_model("llama"), jobs_of([9], 1)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(1))
    method, answers = served(model, jobs)
    assert "through generate, because the paged step's logits differ" in method
    assert len(answers[0]) == 9


@pytest.mark.oldest
def test_a_full_cache_preempts_and_loses_nothing(monkeypatch):
    preemptions, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda self: preemptions.append(preempt(self)))
    model, jobs = random_model("llama"), jobs_of([88, 30, 5, 60, 1, 80, 31], 40)
    assert_as_alone(model, jobs, served(model, jobs, cache_tokens=128, step_tokens=40)[1])
    assert preemptions


def test_a_cache_that_does_not_fit():
    with pytest.raises(ShardprepError, match=r"1,000,000,000,000 tokens x .* Lower --cache-tokens"):
        served(random_model("llama"), [], cache_tokens=10**12)


def on_ranks(folder, jobs):
    """Greedy, so every rank can schedule for itself."""
    from shardprep.engines.deepspeed.shards import Shards, engine_of

    shards = Shards(folder)
    return served(engine_of(shards).module, jobs, shards._world)


@pytest.mark.oldest
@pytest.mark.parametrize("name", ["llama_odd", "olmo2", "gpt_oss", "deepseek_v3", "bloom"])
def test_on_two_ranks(name, ranks, tiny, tiny_shards):
    jobs = jobs_of([37, 2, 9], 4)
    for method, answers in ranks(2).run(on_ranks, tiny_shards(name, 2), jobs):
        assert ("continuous batching" in method) == (name != "bloom"), method
        assert_as_alone(plain_model(tiny(name)), jobs, answers)


@pytest.mark.oldest
def test_a_model_with_an_encoder():
    model, job = random_model("t5_gated"), SequenceRequest(0, [5, 9, 77, 2], 6, GREEDY)
    expected = model.generate(torch.tensor([job.prompt]), max_new_tokens=6, do_sample=False)
    method, [tokens] = served(model, [job])
    assert "because this model has an encoder" in method
    assert [token.id for token in tokens] == expected[0, 1:].tolist()
