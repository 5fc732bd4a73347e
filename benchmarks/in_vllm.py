"""Real vLLM's loaders on a GPU: the time to build a model and fill it, and the bytes that are read.

vLLM must be installed, with Run:ai's streamer and its plugin for S3 in one folder. `--only` takes
a pattern for "MODEL CASE: CONTENDER", such as "mixture (warm|bucket)". It must match our loader.
"""

import json
import os
import re
import statistics
import sys
from contextlib import ExitStack

from benchmarks import buckets, models, vllm_ready
from benchmarks.measure import SHARDPREP, in_shuffled_rounds, print_table, size_of, spread, timed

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


def _arguments(folder, load_format="auto", extra=None, *more):
    extras = ["--model-loader-extra-config", json.dumps(extra)] if extra else []
    return [str(folder), "--load-format", load_format, *extras, *more]


def _on_a_disk(source, shards, sharded, compressed):
    prefetch = "--safetensors-load-strategy", "prefetch"
    everywhere = {
        DEFAULT: _arguments(source),
        OURS: _arguments(shards, "shardprep"),
        "sharded_state": _arguments(sharded, "sharded_state", _SHARDED),
    }
    if compressed:
        everywhere[f"{OURS}, compressed"] = _arguments(compressed, "shardprep")
    on_one_host = everywhere | {
        "default loader with prefetch": _arguments(source, "auto", None, *prefetch),
        STREAMER: _arguments(source, STREAMER),
        f"{OURS}, unsplit": _arguments(source, "shardprep"),
    }
    plain = {READ: [str(shards)]}
    cold = on_one_host | plain | {"plain read of the source": [str(source)]}
    return {"warm": on_one_host, "cold": cold, "cold, one rank": everywhere | plain}


def _in_a_bucket(stack, work, source, shards, sharded):
    server, url = stack.enter_context(buckets.serving(source, work))
    os.environ["RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING"] = "0"
    ours, theirs = (server.upload(one, f"{url}-{one.name}") for one in (shards, sharded))
    timed([*SHARDPREP, "pull", ours, side_files := work / "minio/side-files", "--no-weights"])
    return {
        STREAMER: _arguments(url, STREAMER),
        "runai_streamer_sharded": _arguments(theirs, "runai_streamer_sharded", _SHARDED),
        OURS: _arguments(side_files, "shardprep", {"url": ours}),
    }


def _mixture(options):
    config = models.qwen3_30b_a3b(options.layers or 7)
    return models.servable(options.work / f"mixture-{config.num_hidden_layers}/source", config)


def main(options):
    from benchmarks import vllm_ranks

    def is_chosen(case, label=OURS):
        return re.search(options.only, f"{kind} {case}: {label}")

    for kind, make in (("dense", models.trained_llama), ("mixture", _mixture)):
        cases = ("warm", "cold", "cold, one rank", "bucket", "shares", "ready")
        if not (cases := list(filter(is_chosen, cases))):
            continue
        source = make(options)
        shards, sharded = models.shards_of(source, TP), models.shards_of(source, TP, layout="vllm")
        title = f"The {kind} model, {size_of(source) / 1e9:.1f} GB"
        with ExitStack() as stack:
            # The mixture's noise would not show what trained weights gain.
            compressed = kind == "dense" and models.shards_of(source, TP, compress=True)
            contenders = _on_a_disk(source, shards, sharded, compressed)
            if "bucket" in cases:
                contenders["bucket"] = _in_a_bucket(stack, options.work, source, shards, sharded)
            jobs = [
                vllm_ranks.Job(case, label, own[label], f"-tp {TP}", _ranks_of(case))
                for case, own in contenders.items()
                for turn, label in in_shuffled_rounds(own, options.repeats)
                if case in cases and is_chosen(case, label) and not (turn and label == STREAMER)
            ]
            jobs += [
                vllm_ranks.Job("shares", OURS, _arguments(shards, "shardprep"), arrangement, ranks)
                for arrangement, hosts in _HOSTS.items()
                for ranks in hosts
                if "shares" in cases and (kind == "mixture" or "expert" not in arrangement)
            ]
            results = vllm_ranks.run(TP, source, jobs) if jobs else []
        if wrong := [job for job, result in results if not result.is_right]:
            sys.exit(f"These did not give the default loader's bits: {wrong}")
        _report_times(title, contenders, results)
        _report_shares(title, results)
        if "ready" in cases:
            starts = {one: contenders["cold"][one] for one in (DEFAULT, OURS)}
            # Whichever loader came first would pay for compiling the kernels.
            vllm_ready.report(title, {f"{OURS}, the first start": starts[OURS]} | starts)


def _ranks_of(case):
    return [0] if case == "cold, one rank" else list(range(TP))


def _report_times(title, contenders, results):
    for case, labels in contenders.items():
        runs = {one: [r for job, r in results if job[:2] == (case, one)] for one in labels}
        if not runs[OURS]:
            continue
        ours, rows = statistics.median(result.seconds for result in runs[OURS]), []
        for label, own in filter(lambda pair: pair[1], runs.items()):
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
