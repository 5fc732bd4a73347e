"""Ranks of real vLLM that build a model again and again, each time with another loader."""

import gc
import os
import pickle
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model_loader
from vllm.utils.torch_utils import set_default_torch_dtype

from benchmarks.measure import HostMemory, read_all, set_cache

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.engines import comparison, vllm_loaders, vllm_plugin
from support.engines.vllm_loaders import DEVICE, config_of


class Job(NamedTuple):
    source: Path  # from which the default loader gives the right bits
    case: str
    label: str
    arguments: list[str]  # only a folder, for a plain read
    arrangement: str
    ranks: list[int]  # those that load


class Result(NamedTuple):
    seconds: float = 0
    host: float = 0  # the growth of its memory, in GB
    read: int = 0  # from the disk, with whatever the kernel reads ahead
    held: int = 0
    is_right: bool = True


def run(count, jobs):
    with tempfile.NamedTemporaryFile() as file:
        if not comparison.in_ranks(count, _rank, jobs, file.name, forked=DEVICE == "cpu"):
            sys.exit("A rank failed.")
        return pickle.load(file)


def _rank(*arguments):
    """It ends at once, since NCCL's and Run:ai's threads would keep a rank that failed alive."""
    try:
        _run_jobs(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _run_jobs(rank, count, address, jobs, report):
    torch.set_num_threads(max(1, os.cpu_count() // count))
    vllm_loaders.prepare()
    arrangement, results = None, []
    for job in jobs:
        original = [str(job.source), *job.arrangement.split()]
        if job.arrangement != arrangement:
            arrangement, expected, config = job.arrangement, {}, None
            gc.collect()
            distributed.destroy_model_parallel()
            vllm_plugin.join(rank, count, address, original)
        if job.source not in expected:
            expected[job.source] = dict(_filled(config_of(original)).named_parameters())
        world = distributed.get_world_group()
        config = config_of([*job.arguments, *arrangement.split()]) if job.arguments[1:] else None
        if rank == 0 and job.case != "bucket":
            set_cache(Path(job.arguments[0]), job.case)
        gc.collect()
        world.barrier()
        by_rank = [None] * count
        own = _measure(job, config, rank, expected[job.source]) if rank in job.ranks else Result()
        torch.distributed.all_gather_object(by_rank, own, world.cpu_group)
        seconds, host, read, held, right = zip(*by_rank, strict=True)
        results.append((job, Result(max(seconds), max(host), sum(read), sum(held), all(right))))
        if rank == 0:
            what = job.source.parent.name, job.case, job.label, job.arrangement, job.ranks
            print(*what, results[-1][1], file=sys.stderr)
    if rank == 0:
        Path(report).write_bytes(pickle.dumps(results))
    world.barrier()


def _filled(config):
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        loader = get_model_loader(config.load_config)
        with torch.device(DEVICE):
            model = loader.create_model(config, config.model_config)
        loader.load_weights(model, config.model_config)
    torch.get_device_module(DEVICE).synchronize()
    return model


def _measure(job, config, rank, expected):
    process, found = psutil.Process(), {}
    with HostMemory() as host:
        started, before = time.perf_counter(), process.io_counters().read_bytes
        if config:
            found = dict(_filled(config).named_parameters())
        elif (share := Path(job.arguments[0], f"rank-{rank:02}")).exists():
            read_all(share)
        elif rank == 0:
            read_all(share.parent, 4 * len(job.ranks))
        seconds, read = time.perf_counter() - started, process.io_counters().read_bytes - before
    is_right = all(torch.equal(tensor, expected[name]) for name, tensor in found.items())
    for tensor in found.values():
        tensor.data.zero_()  # the next model gets the same memory
    return Result(seconds, host.growth, read, sum(t.nbytes for t in found.values()), is_right)
