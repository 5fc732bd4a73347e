"""split, verify and merge against `cp -r` and a plain read, round by round in one run."""

import functools
import re
import shutil
import statistics
import sys

import torch

from benchmarks import launch, models
from benchmarks.measure import (
    SHARDPREP,
    evict,
    in_shuffled_rounds,
    print_progress,
    print_table,
    read_all,
    set_cache,
    size_of,
    spread,
    timed,
)

COPY = "cp -r, sync"
_RIGHT = 0.05  # bfloat16's own error is about 0.01, and a wrong cut gives 0.3 or more


def contenders(work, layers):
    """Label -> a function that makes the source, and the options of its split."""
    opt = models.opt_13b(layers)

    def plain():
        return models.generate(work / f"opt-{layers}", opt)

    def other(name, config, **options):
        return lambda: models.generate(work / f"{name}-{layers}", config, **options)

    def quantized(name, settings, encode):
        return other(name, models.opt_13b(layers, quantization_config=settings), encode=encode)

    fp8, awq = (
        quantized("fp8", models.FP8, models.as_fp8),
        quantized("awq", models.AWQ, models.as_awq),
    )
    mxfp4 = other("mxfp4", models.gpt_oss_20b(max(1, layers // 3)), encode=models.as_mxfp4)
    lora, bfloat16 = models.generate_lora(work / "lora", opt), ["--dtype", "bfloat16"]
    moe, vllm = other("moe", models.qwen3_30b_a3b(layers // 2)), ["--layout", "vllm"]
    llama = other("llama", models.llama_13b(layers))
    llama_awq = models.llama_13b(layers, quantization_config=models.AWQ)
    return {
        "split": (plain, []),
        "split from .bin": (other("bin", opt, form="bin"), []),
        "split, tp=8": (plain, ["--tp", 8]),
        "split, mixture, tp=8": (moe, ["--tp", 8]),
        "split --dtype bfloat16": (plain, bfloat16),
        "split --quantize int8": (plain, ["--quantize", "int8"]),
        "split --layout kernel": (plain, ["--layout", "kernel"]),
        "split --layout vllm": (llama, vllm),
        "split --layout vllm, mixture, tp=8": (moe, [*vllm, "--tp", 8]),
        "split --layout vllm, AWQ": (other("llama-awq", llama_awq, encode=models.as_awq), vllm),
        "split --layout sglang": (llama, ["--layout", "sglang"]),
        "split --adapter": (plain, ["--adapter", lora]),
        "split --quantize fp8": (plain, ["--quantize", "fp8"]),
        "split, keeping FP8": (fp8, []),
        "split, keeping MXFP4": (mxfp4, []),
        "split, keeping NVFP4": (quantized("nvfp4", models.NVFP4, models.as_nvfp4), []),
        "split, keeping AWQ": (awq, []),
        "split from FP8": (fp8, bfloat16),
        "split from MXFP4": (mxfp4, bfloat16),
        "split from AWQ": (awq, bfloat16),
    }


def main(options):
    layers, output = options.layers or 12, options.work / "output"
    source = models.generate(options.work / f"opt-{layers}", models.opt_13b(layers))
    shards = options.work / "shards"
    timed([*SHARDPREP, "split", "--model", source, "--tp", 4, "--output", shards, "--force"])
    commands = {COPY: (source, ["cp", "-r", source, output])}
    for label, (make, extra) in contenders(options.work, layers).items():
        if re.search(options.only, label):
            split = [*SHARDPREP, "split", "--model", make(), "--output", output, *extra]
            commands[label] = make(), split if "--tp" in extra else [*split, "--tp", 4]
    if re.search(options.only, "merge"):
        commands["merge"] = shards, [*SHARDPREP, "merge", shards, "--output", output]

    # Every ratio rests on cp, whose time varies the most, so it runs three times in a round.
    labels, folders = [COPY, COPY, *commands], {shards, *(f for f, _ in commands.values())}
    for cache in ("warm", "cold"):
        runs, sizes = {label: [] for label in commands}, {}
        for _, label in in_shuffled_rounds(labels, options.repeats):
            folder, command = commands[label]
            shutil.rmtree(output, ignore_errors=True)
            for other in folders - {folder}:
                evict(other)
            set_cache(folder, cache)
            runs[label].append(timed(command))
            sizes[label] = size_of(folder), size_of(output)
            print_progress(cache, label, runs[label][-1][0])
        _report(f"{cache.capitalize()} page cache", runs, sizes)
    shutil.rmtree(output)
    if re.search(options.only, "verify"):
        _verify(shards, options.repeats)
    if re.search(options.only, "logits"):
        _check_logits(commands, output)
    shutil.rmtree(shards)


def _report(title, runs, sizes):
    def per_byte(label):
        """Of the input, or of the output when the source is dequantized."""
        size = sizes[label][label.startswith("split from") and ".bin" not in label]
        return statistics.median(seconds for seconds, _ in runs[label]) / size

    rows = [
        [
            label,
            "{:.2f} / {:.2f}".format(*(size / 1e9 for size in sizes[label])),
            spread([seconds for seconds, _ in results]),
            f"{1e-9 / per_byte(label):.2f}",
            f"{per_byte(label) / per_byte(COPY):.2f}",
            f"{max(memory for _, memory in results):.0f}",
        ]
        for label, results in runs.items()
    ]
    print_table(title, ["", "GB in / out", "seconds", "GB/s", "time over cp's", "peak MB"], rows)


def _verify(shards, repeats):
    reads, checks = [], []
    for _ in range(repeats):
        evict(shards)
        reads.append(read_all(shards))
        evict(shards)
        checks.append(timed([*SHARDPREP, "verify", shards])[0])
    helps = [timed([*SHARDPREP, "--help"])[0] for _ in range(3 * repeats)]
    ratio = statistics.median(checks) / statistics.median(reads)
    rows = [
        ["plain read, 4 threads, cold", spread(reads), "1.00"],
        ["verify, cold", spread(checks), f"{ratio:.2f}"],
        ["--help", spread(helps), ""],
    ]
    print_table("Reading", ["", "seconds", "ratio"], rows)


@functools.cache
def _expected_logits(source, adapter):
    return launch.in_ranks(1, launch.plain_logits, source, torch.bfloat16, adapter)[0]


def _check_logits(commands, output):
    """For the other layouts, see the peers suite and tests/check_engines.py."""
    rows = []
    for label, (folder, command) in commands.items():
        if label.startswith("split") and "--layout" not in label:
            adapter = command[-1] if "--adapter" in command else None
            expected = _expected_logits(folder, adapter)
            timed(command)
            ranks = 8 if "tp=8" in label else 4
            logits = launch.in_ranks(ranks, launch.shard_logits, output, torch.bfloat16)
            rows.append([label, round(max(launch.error_of(x, expected) for x in logits), 4)])
            shutil.rmtree(output)
    print_table("Logits against plain transformers, in bfloat16", ["", "relative error"], rows)
    if not all(error < _RIGHT for _, error in rows):
        sys.exit("Some logits are wrong.")
