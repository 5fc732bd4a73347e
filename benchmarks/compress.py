"""`split --compress` on a trained model's values: the split, and `shardprep.load` on a GPU.

`--only` takes a pattern for the cases: split, bfloat16, fp8 and bucket.
"""

import gc
import os
import re
import shutil
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import NamedTuple

import obstore
import torch
import torch.distributed as dist

import shardprep
from benchmarks import buckets, launch, models
from benchmarks.load import TP, wait_for_the_device
from benchmarks.measure import (
    SHARDPREP,
    in_shuffled_rounds,
    print_progress,
    print_table,
    read_all,
    set_cache,
    size_of,
    spread,
    timed,
)

# isort: split
from support.proxy import Proxy
from support.stores import environment_for

OURS, PLAIN, READ = "compressed shards", "ordinary shards", "plain read"
_BYTES_PER_SECOND = 500 * 10**6  # for the whole host


class Job(NamedTuple):
    case: str
    state: str  # warm, cold or capped
    label: str
    address: object


def main(options):
    source = models.trained_llama(options)
    cases = [one for one in ("split", "bfloat16", "fp8", "bucket") if re.search(options.only, one)]
    if "split" in cases:
        _time_splits(source, options.repeats)
    plain, compressed = models.shards_of(source, TP), models.shards_of(source, TP, compress=True)
    jobs, once, settings = [], [], {}
    if "bfloat16" in cases:
        jobs += _on_a_disk("bfloat16", source, plain, compressed)
    if "fp8" in cases:  # its shards stand for a checkpoint in FP8
        fp8 = models.shards_of(source, TP, quantize="fp8")
        jobs += _on_a_disk("fp8", fp8, fp8, models.shards_of(fp8, TP, compress=True))
    with ExitStack() as stack:
        if "bucket" in cases:
            server, url = stack.enter_context(buckets.serving(source, options.work))
            proxy = stack.enter_context(closing(Proxy(server.port, _BYTES_PER_SECOND)))
            settings = environment_for(proxy.url)
            ours = server.upload(compressed, f"{url}-compressed")
            once = [Job("bfloat16", "capped", OURS, ours), Job("bfloat16", "capped", READ, url)]
        if jobs or once:  # the cap fixes a bucket's times, so they are taken once
            rounds = [jobs + once, *[jobs] * (options.repeats - 1)]
            _time_loads(source, filter(None, rounds), settings)
    for one in {job.address for job in jobs}:
        print(f"{one.name}: {size_of(one) / 1e9:.2f} GB")


def _time_splits(source, repeats):
    output = source.with_name("output")
    split = [*SHARDPREP, "split", "--model", source, "--tp", TP, "--output", output]
    commands = {"split": split, "split --compress": [*split, "--compress"]}
    commands["cp -r, sync"] = ["cp", "-r", source, output]
    runs = {label: [] for label in commands}
    for _, label in in_shuffled_rounds(commands, repeats):
        set_cache(source, "warm")
        runs[label].append((*timed(commands[label]), size_of(output) / 1e9))
        print_progress("warm", label, runs[label][-1][0])
        shutil.rmtree(output)
    rows = []
    for label, results in runs.items():
        seconds, memory, sizes = zip(*results, strict=True)
        rows.append([label, f"{sizes[0]:.2f}", spread(seconds), f"{max(memory):.0f}"])
    title = f"{size_of(source) / 1e9:.1f} GB, warm, on {os.cpu_count()} cores"
    print_table(title, ["", "GB out", "seconds", "peak MB"], rows)


def _on_a_disk(case, source, plain, compressed):
    """The first is the first load of its processes, with all that they do only once."""
    folders = {OURS: compressed, PLAIN: plain}
    loads = [Job(case, state, *one) for one in folders.items() for state in ("cold", "warm")]
    return [*loads[:2], Job(case, "cold", READ, source), *loads[2:]]


def _time_loads(source, rounds, settings):
    (expected,) = launch.in_ranks(1, launch.plain_logits, source, torch.bfloat16)
    runs = {}
    for jobs in rounds:
        times, logits = zip(*launch.in_ranks(TP, _run_jobs, jobs, settings), strict=True)
        if not all(launch.error_of(one, expected) < launch.RIGHT for one in logits):
            sys.exit(f"{jobs[0]} gives wrong logits.")
        for job, seconds in zip(jobs, map(max, zip(*times, strict=True)), strict=True):
            runs.setdefault(job[:3], []).append(seconds)
            print_progress(f"{job.case} {job.state}", job.label, seconds)
    rows = []
    for key, seconds in sorted(runs.items()):
        ours = statistics.median(runs[*key[:2], OURS])
        rows.append([*key, spread(seconds), f"{statistics.median(seconds) / ours:.2f}"])
    title = f"shardprep.load at tp={TP}; capped is a bucket at {_BYTES_PER_SECOND / 1e6:.0f} MB/s"
    print_table(title, ["", "", "", "seconds", "over compressed shards"], rows)


def _run_jobs(jobs, settings):
    """Each job's seconds, and the first one's logits. A case's loads must have the same bits."""
    os.environ.update(settings)
    times, expected, logits = [], {}, None
    for job in jobs:
        if dist.get_rank() == 0 and job.state != "capped":
            set_cache(job.address, job.state)
        gc.collect()
        torch.cuda.empty_cache()
        dist.barrier()
        started = time.perf_counter()
        if job.label != READ:
            model = shardprep.load(job.address).module
            wait_for_the_device()
        elif dist.get_rank() == 0:
            (_read_bucket if job.state == "capped" else read_all)(job.address, 4 * TP)
        times.append(time.perf_counter() - started)
        if job.label != READ:
            logits = launch.logits_of(model) if logits is None else logits
            bits = [one.flatten().view(torch.uint8) for one in model.state_dict().values()]
            assert all(map(torch.equal, bits, expected.setdefault(job.case, bits))), job
            del model, bits
    return times, logits


def _read_bucket(url, threads):
    store, step = obstore.store.from_url(url, client_options={"allow_http": True}), 2**23

    def read(span):
        obstore.get_range(store, span[0], start=span[1], length=step)

    listed = obstore.list(store).collect()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, [(o["path"], at) for o in listed for at in range(0, o["size"], step)]))
