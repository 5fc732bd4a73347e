"""Runs jobs as a replica would, in this process, and judges them by plain forward passes."""

from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from shardprep.server.generation import Batcher, run_unbatched
from shardprep.server.ranks import prepare
from shardprep.server.scheduler import Scheduler
from shardprep.server.wire import Sampling, SequenceRequest

ALONE = SimpleNamespace(together=nullcontext, gather=lambda value: [value])  # a world of one
GREEDY = Sampling(temperature=0)


def jobs_of(lengths, new_tokens):
    seeded = torch.Generator().manual_seed(0)
    prompts = [torch.randint(3, 490, [length], generator=seeded).tolist() for length in lengths]
    options = {"top_logprobs": 1, "scores_prompt": True}
    return [
        SequenceRequest(i, prompt, new_tokens, GREEDY, **options)
        for i, prompt in enumerate(prompts)
    ]


@torch.no_grad()
def served(model, jobs, world=ALONE, cache_tokens=1024, step_tokens=16):
    """How it ran, and each job's tokens with their scores, from the prompt's second on."""
    runner, ready = prepare(model, world, cache_tokens)
    outputs, tokens = [], defaultdict(list)
    if runner:
        batch = Batcher(runner.run, Scheduler(runner.pages, step_tokens), model.device)
        for job in jobs:
            batch.add(job)
        while batch:
            outputs += batch.step()
    else:
        for job in jobs:
            run_unbatched(model, job, outputs.append)
    for output in outputs:
        assert not output.error
        tokens[output.sequence] += output.prompt + [output.token] * bool(output.token)
    return ready.method, [tokens[job.id] for job in jobs]


@torch.no_grad()
def assert_as_alone(model, jobs, answers, tolerance=1e-4):
    for job, tokens in zip(jobs, answers, strict=True):
        known = job.prompt[:1] if job.scores_prompt else job.prompt
        ids = torch.tensor([known + [token.id for token in tokens]], device=model.device)
        assert ids[0, : len(job.prompt)].tolist() == job.prompt
        assert ids.shape[1] == len(job.prompt) + job.max_tokens
        logprobs = model(input_ids=ids).logits[0, len(known) - 1 : -1].float().log_softmax(-1).cpu()
        own, best = logprobs.gather(1, ids[0, len(known) :, None].cpu())[:, 0], logprobs.amax(-1)
        assert [token.logprob for token in tokens] == pytest.approx(own.tolist(), abs=tolerance)
        assert [token.top[0][1] for token in tokens] == pytest.approx(best.tolist(), abs=tolerance)
        assert all(token.logprob == token.top[0][1] for token in tokens[-job.max_tokens :])
