"""Real vLLM's loaders on a GPU: the time to build a model and fill it, and the bytes that are read.

vLLM must be installed, with Run:ai's streamer and its plugin for S3 in one folder. `--only` takes
a pattern for "MODEL CASE: CONTENDER", such as "mixture (warm|cold)". It must match our loader.
"""

import json
import os
import re
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial

from benchmarks import buckets, models, vllm_ranks, vllm_ready
from benchmarks.measure import SHARDPREP, in_shuffled_rounds, print_table, size_of, spread, timed
from benchmarks.vllm_ranks import Job

TP = 4
OURS, DEFAULT, READ = "--load-format shardprep", "default loader", "plain read of the share"
STREAMER = "runai_streamer"  # it takes many times as long as the others, so it runs once
_SHARDED = {"pattern": f"model-tp{TP}-rank-{{rank}}-part-{{part}}.safetensors"}
# Ranks' arrangements, each with the ranks that a host might hold.
_HOSTS = {
    "-tp 2 -pp 2": [[0], [3], [0, 1], [0, 2]],
    "-pp 4": [[1], [2, 3]],
    "-tp 4 --enable-expert-parallel": [[1], [2, 3]],
}
# The mixture's noise would not show what trained weights gain, and a dense model has no experts.
_NOT_FOR = {"mixture": "compressed", "dense": "expert"}


def _flags(load_format, extra=None):
    extras = ["--model-loader-extra-config", json.dumps(extra)] if extra else []
    return ["--load-format", load_format, *extras]


# The options of the split that each reads, or None for the source, and its flags for vLLM.
_OF_ONE_RANK = {
    DEFAULT: (None, _flags("auto")),
    OURS: ({}, _flags("shardprep")),
    "sharded_state": ({"layout": "vllm"}, _flags("sharded_state", _SHARDED)),
    f"{OURS}, compressed": ({"compress": True}, _flags("shardprep")),
}
_OF_ALL_RANKS = _OF_ONE_RANK | {
    "default loader with prefetch": (None, ["--safetensors-load-strategy", "prefetch"]),
    STREAMER: (None, _flags(STREAMER)),
    f"{OURS}, unsplit": (None, _flags("shardprep")),
}
_ON_A_DISK = {
    "warm": _OF_ALL_RANKS,
    "cold": _OF_ALL_RANKS | {READ: ({}, []), "plain read of the source": (None, [])},
    "cold, one rank": _OF_ONE_RANK | {READ: ({}, [])},
}


def _on_a_disk(source, split, flags):
    return [str(source if split is None else models.shards_of(source, TP, **split)), *flags]


def _in_a_bucket(server, work, source):
    folders = source, models.shards_of(source, TP), models.shards_of(source, TP, layout="vllm")
    os.environ["RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING"] = "0"
    with ThreadPoolExecutor() as pool:
        url, ours, theirs = pool.map(partial(buckets.put, server), folders)
    side_files = work / f"minio/side-files-{source.parent.name}"
    timed([*SHARDPREP, "pull", ours, side_files, "--no-weights"])
    return {
        STREAMER: [url, *_flags(STREAMER)],
        "runai_streamer_sharded": [theirs, *_flags("runai_streamer_sharded", _SHARDED)],
        OURS: [str(side_files), *_flags("shardprep", {"url": ours})],
    }


def _mixture(options):
    config = models.qwen3_30b_a3b(options.layers or 7)
    return models.servable(options.work / f"mixture-{config.num_hidden_layers}/source", config)


def _is_chosen(only, kind, case, label=OURS):
    return re.search(only, f"{kind} {case}: {label}") and not re.search(
        _NOT_FOR[kind], case + label
    )


def _jobs(server, options, source, is_chosen):
    """Only the folders that they read are made."""
    cases = {
        case: {one: _on_a_disk(source, *how) for one, how in own.items() if is_chosen(case, one)}
        for case, own in _ON_A_DISK.items()
        if is_chosen(case)
    }
    if is_chosen("bucket"):
        cases["bucket"] = _in_a_bucket(server(), options.work, source)
    for case, own in cases.items():
        ranks = [0] if case == "cold, one rank" else list(range(TP))
        for turn, label in in_shuffled_rounds(own, options.repeats):
            if is_chosen(case, label) and not (turn and label == STREAMER):
                yield Job(source, case, label, own[label], f"-tp {TP}", ranks)
    for arrangement, hosts in _HOSTS.items():
        if is_chosen("shares", f"{OURS} {arrangement}"):
            arguments = _on_a_disk(source, *_OF_ONE_RANK[OURS])
            yield from (Job(source, "shares", OURS, arguments, arrangement, one) for one in hosts)


def main(options):
    chosen, jobs = [], []
    with ExitStack() as stack:
        server = cache(lambda: stack.enter_context(buckets.running(options.work)))  # on demand
        for kind, make in (("dense", models.trained_llama), ("mixture", _mixture)):
            is_chosen = partial(_is_chosen, options.only, kind)
            if any(map(is_chosen, [*_ON_A_DISK, "bucket", "shares", "ready"])):
                jobs += _jobs(server, options, source := make(options), is_chosen)
                title = f"The {kind} model, {size_of(source) / 1e9:.1f} GB"
                chosen.append((title, source, is_chosen))
        results = vllm_ranks.run(TP, jobs) if jobs else []
    if wrong := [job for job, result in results if not result.is_right]:
        sys.exit(f"These did not give the default loader's bits: {wrong}")
    for title, source, _ in chosen:
        own = [(job, result) for job, result in results if job.source == source]
        _report_times(title, own)
        _report_shares(title, own)
    for title, source, is_chosen in chosen:
        if is_chosen("ready"):
            starts = {one: _on_a_disk(source, *_OF_ONE_RANK[one]) for one in (OURS, DEFAULT)}
            # Whichever loader came first would pay for compiling the kernels.
            vllm_ready.report(title, {f"{OURS}, the first start": starts[OURS]} | starts)


def _report_times(title, results):
    for case in (*_ON_A_DISK, "bucket"):
        runs = {}
        for job, result in results:
            if job.case == case:
                runs.setdefault(job.label, []).append(result)
        if not runs:
            continue
        ours, rows = statistics.median(result.seconds for result in runs[OURS]), []
        for label, own in sorted(runs.items()):
            seconds = [result.seconds for result in own]
            read = statistics.median(result.read for result in own) / 1e9
            ratio = statistics.median(seconds) / ours
            host = max(result.host for result in own)
            rows.append([label, spread(seconds), f"{ratio:.2f}", f"{read:.1f}", f"{host:.2f}"])
        header = ["", "seconds", "over ours", "GB from the disk", "host GB a rank"]
        print_table(f"{title}, tp={TP}, {case}", header, rows)


def _report_shares(title, results):
    rows = [
        [job.arrangement, job.ranks, f"{result.held / 1e9:.2f}", f"{result.read / result.held:.3f}"]
        for job, result in results
        if job.case == "shares"
    ]
    if rows:
        header = ["", "the host's ranks", "GB held", "read over held"]
        print_table(f"{title}, from shards for tp={TP}, cold", header, rows)
