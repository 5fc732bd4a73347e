"""On a GPU the ranks sum over real NCCL, even if they share one card."""

import sys

import pytest
import torch

from support.models import logits_of, plain_model, relative_error, tokens_of
from support.processes import ROOT, run
from support.ranks import ROUTES, load_engine, rank

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="NCCL needs a GPU"),
]

FAMILIES = ["llama", "opt", "mixtral", "gemma3", "bloom", "t5"]


def outputs_of_replica(route, folder, tp):
    engine = load_engine(route, folder)
    outputs = logits_of(engine.module, rank() // tp), tokens_of(engine.module, rank() // tp)
    assert "deepspeed.comm.custom_collective" not in sys.modules  # its peer-to-peer all-reduce
    return torch.distributed.get_backend(engine.mp_group), engine.module.device.type, *outputs


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(("tp", "replicas"), [(2, 1), (3, 1), (2, 2)])
def test_matches_transformers(tp, replicas, name, route, ranks, tiny, tiny_shards):
    plain = plain_model(tiny(name))
    results = ranks(tp * replicas).run(outputs_of_replica, route, tiny_shards(name, tp), tp)
    for index, (backend, device, logits, tokens) in enumerate(results):
        assert (backend, device) == ("nccl", "cuda")
        assert relative_error(logits, logits_of(plain, index // tp)) < 1e-5
        assert tokens == tokens_of(plain, index // tp)


def test_the_benchmarks_ranks_use_nccl():
    script = """
import torch
from benchmarks import launch
print(launch.in_ranks(2, torch.distributed.get_backend))
"""
    result = run([sys.executable, "-c", script], cwd=ROOT)
    assert result.stdout == "['nccl', 'nccl']\n"
