import os
import signal
from contextlib import closing
from functools import cache

import pytest
import torch

import shardprep
from support.disk import Disk
from support.hub import Hub
from support.models import save_model
from support.ranks import Ranks
from support.selection import is_slow

torch.set_num_threads(1)  # idle threads spin, and would take the cores from the ranks

# With more processes than cores, gloo's network thread preempts the thread whose lock it needs,
# and then spins. Under this policy, which the ranks inherit, a thread that wakes waits its turn.
if hasattr(os, "SCHED_BATCH"):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

# A background job starts with SIGINT ignored, and so would the commands that the tests interrupt.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_itemcollected(item):
    if is_slow(item):
        item.add_marker("slow")


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n)` is a launch of n real ranks, shared by all tests."""
    launches = {}
    yield lambda size: launches.setdefault(size, Ranks(size))
    for launch in launches.values():
        launch.close()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(name)` is a generated checkpoint. Tests must not change it."""
    return cache(lambda name, **options: save_model(tmp_path_factory.mktemp(name), name, **options))


@pytest.fixture(scope="session")
def tiny_shards(tiny, tmp_path_factory):
    """`tiny_shards(name, tp)` is its shard folder. Tests must not change it."""

    @cache
    def split(name, tp, **options):
        return shardprep.split(
            tiny(name), tp, tmp_path_factory.mktemp(f"{name}-tp{tp}-"), **options
        )

    return split


@pytest.fixture
def disk(monkeypatch):
    return Disk(monkeypatch)


@pytest.fixture
def hub():
    with closing(Hub()) as server:
        yield server


@pytest.fixture(scope="session")
def larger(tmp_path_factory):
    """A 100 MB checkpoint whose tensors span several blocks, and its shards at tp=3."""
    sizes = {"hidden_size": 512, "intermediate_size": 4500, "vocab_size": 10007}
    source = save_model(tmp_path_factory.mktemp("larger"), "llama", **sizes)
    return source, shardprep.split(source, 3, tmp_path_factory.mktemp("larger-tp3-"))
