"""How much room a rank finds, and what a failed load leaves behind."""

import gc
import json
import os
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch

import shardprep
from support.models import logits_of, plain_model, relative_error
from support.ranks import outputs_of, rank


def process_in(tmp_path, membership, mount, files):
    (tmp_path / "cgroup").write_text(membership)
    other = "22 1 0:5 / /dev rw shared:2 - devtmpfs udev rw\n"
    (tmp_path / "mountinfo").write_text(other + mount.format(tmp_path / "fs"))
    for name, text in files.items():
        (path := tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return tmp_path


@pytest.mark.parametrize(
    ("membership", "mount", "files", "room"),
    [
        (  # Slurm: the job has the limit, and the task is two levels down
            "0::/job/step/task\n",
            "30 1 0:26 / {} rw shared:4 - cgroup2 cgroup2 rw\n",
            {
                "job/memory.max": "9000\n",
                "job/memory.stat": "anon 1000\nfile 7000\n",
                "job/step/task/memory.max": "max\n",
            },
            [8000],
        ),
        (  # a container that is shown only its own part
            "5:cpu,cpuacct:/other\n4:memory:/docker/ab/inner\n0::/\n",
            "30 1 0:26 /docker/ab {} rw - cgroup cgroup rw,memory\n",
            {"memory.limit_in_bytes": "5000\n", "inner/memory.limit_in_bytes": "3000\n"},
            [3000, 5000],
        ),
        ("0::/\n", "30 1 0:26 / {} rw - cgroup2 none rw\n", {"memory.max": "70\n"}, [70]),
        ("0::/\n", "", {}, []),
    ],
)
def test_limits_of_nested_cgroups(membership, mount, files, room, tmp_path):
    from shardprep.loader.memory import cgroup_room

    assert list(cgroup_room(process_in(tmp_path, membership, mount, files))) == room


@pytest.mark.parametrize(("unified", "expected"), [(True, 5000), (False, 100)])
def test_a_gpu_that_shares_the_hosts_memory_may_have_the_page_cache(unified, expected):
    from shardprep.loader.memory import free_memory

    gpu = {"memory_reserved": 0, "memory_allocated": 0, "mem_get_info": (100, 9000)}
    gpu["get_device_properties"] = SimpleNamespace(is_integrated=unified)
    with (
        mock.patch.multiple(torch.cuda, **{k: mock.Mock(return_value=v) for k, v in gpu.items()}),
        mock.patch.object(psutil, "virtual_memory", return_value=SimpleNamespace(available=5000)),
    ):
        assert free_memory(torch.device("cuda:0")) == expected


def load_with_no_memory(folder, **variables):
    none = SimpleNamespace(available=1000)
    with (
        mock.patch.object(psutil, "virtual_memory", return_value=none),
        mock.patch.object(torch.cuda, "mem_get_info", return_value=(-(10**12), 0)),
        mock.patch.dict(os.environ, variables),
    ):
        return outputs_of("load", folder)[0]


def test_a_wrong_estimate_can_be_overridden(ranks, tiny, tiny_shards):
    shards = tiny_shards("llama", 2)
    assert "SHARDPREP_FREE_MEMORY=80GB" in ranks(2).refusal(load_with_no_memory, shards)
    for logits in ranks(2).run(load_with_no_memory, shards, SHARDPREP_FREE_MEMORY="80GB"):
        assert relative_error(logits, logits_of(plain_model(tiny("llama")))) < 1e-5


def after_deepspeed_raises(folder):
    import deepspeed

    from shardprep.loader import batches

    shards, frozen = shardprep.Shards(folder), gc.get_freeze_count()
    listed, model = json.loads(Path(shards.checkpoint).read_text()), shards.empty_model()
    listed["checkpoints"][-1] = "absent.safetensors"
    threads, during = set(threading.enumerate()), []

    def note(phase, info):
        if phase == "stop" and info["generation"] == 2:
            during.append(gc.get_freeze_count())

    gc.callbacks.append(note)
    with mock.patch.object(batches, "BATCH_BYTES", 2**12), pytest.raises(FileNotFoundError):
        deepspeed.init_inference(model, checkpoint=listed, **shards.options)
    gc.callbacks.remove(note)
    for thread in set(threading.enumerate()) - threads:
        thread.join(2)
    left = [t.name for t in set(threading.enumerate()) - threads if not t.daemon]
    return max(during) > 10_000, gc.get_freeze_count() <= frozen, left


@pytest.mark.oldest
def test_a_load_that_deepspeed_abandons_leaves_nothing_frozen_or_running(ranks, tiny_shards):
    shards = tiny_shards("llama", 2, max_part_size="300kB")
    assert ranks(2).run(after_deepspeed_raises, shards) == [(True, True, [])] * 2


def deepspeed_fails_on_rank_one(folder):
    import deepspeed

    failure = {"side_effect": LookupError("the trap")} if rank() else {}
    with (
        mock.patch.object(deepspeed, "init_inference", wraps=deepspeed.init_inference, **failure),
        pytest.raises(LookupError if rank() else shardprep.ShardprepError, match="the trap"),
    ):
        shardprep.load(folder)
    return outputs_of("load", folder)[0]


def test_deepspeed_raising_on_one_rank_ends_load_on_all(ranks, tiny, tiny_shards):
    for logits in ranks(2).run(deepspeed_fails_on_rank_one, tiny_shards("llama", 2)):
        assert relative_error(logits, logits_of(plain_model(tiny("llama")))) < 1e-5
