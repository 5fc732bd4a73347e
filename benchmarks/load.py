"""From the call to a ready engine on a GPU, then decoding, against DeepSpeed's own routes."""

import gc
import os
import re
import shutil
import statistics
import sys
import time
from importlib.util import find_spec
from itertools import pairwise

import torch

from benchmarks import launch, models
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
from shardprep.loader.copying import BYPASSES_CACHE

TP = 4
AUTOTP, STOCK = "from_pretrained, then AutoTP", "DeepSpeed's checkpoint= on the original files"
OURS, OUR_CHECKPOINT = "shardprep.load", "checkpoint= on shards"
CAST, INT8, READ = "shardprep.load(dtype=bfloat16)", "shardprep.load, int8", "plain parallel read"
UNCHECKED = "shardprep.load(verify=False)"
LIBRARY = "fastsafetensors, files to GPU only"
_NEW_TOKENS = 6
_HEADER = [
    *("", "launches", "first load, s", "ratio", "second load, s", "ratio", "host GB a rank"),
    *("GPU GB a rank", "over its weights", "logit error", "ms a token"),
]


def make_engine(label, folder, dtype=torch.float16):
    import deepspeed
    import transformers

    import shardprep

    parallel = {"tensor_parallel": {"tp_size": TP}, "dtype": dtype}
    if label == AUTOTP:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        return deepspeed.init_inference(model, **parallel)
    if label == STOCK:
        with torch.device("meta"):
            config = transformers.AutoConfig.from_pretrained(folder)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        files = sorted(map(str, folder.glob("*.safetensors")))
        checkpoint = {"type": "ds_model", "version": 1.0, "checkpoints": files}
        return deepspeed.init_inference(model.eval(), checkpoint=checkpoint, **parallel)
    if label == OUR_CHECKPOINT:
        shards = shardprep.Shards(folder, dtype=dtype)
        model = shards.empty_model()
        return deepspeed.init_inference(model, checkpoint=shards.checkpoint, **shards.options)
    dtype = torch.bfloat16 if label == CAST else dtype
    return shardprep.load(folder, dtype=dtype, verify=label != UNCHECKED)


def _load_once(label, folder, decode):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with launch.HostMemory() as host:
        started = time.perf_counter()
        if label == LIBRARY:
            _read_with_fastsafetensors(folder)
        else:
            model = make_engine(label, folder).module
        torch.cuda.synchronize()
        result = {"seconds": time.perf_counter() - started}
    result |= {"host": host.growth, "gpu": torch.cuda.max_memory_allocated() - before}
    if label != LIBRARY:
        result["weights"] = sum(parameter.nbytes for parameter in model.parameters())
        result["logits"] = launch.logits_of(model)
    if decode:
        result["token"] = _milliseconds_per_token(model)
    return result


def _milliseconds_per_token(model):
    """The median gap between the steps of `generate`, which leaves out the prompt."""
    moments, count = [], 1 + _NEW_TOKENS

    def note_the_time(ids, scores):
        torch.cuda.synchronize()
        moments.append(time.perf_counter())
        return scores

    options = {"min_new_tokens": count, "max_new_tokens": count}
    model.generate(launch.prompt("cuda"), logits_processor=[note_the_time], **options)
    return 1000 * statistics.median(after - before for before, after in pairwise(moments))


def _read_with_fastsafetensors(folder):
    from fastsafetensors import SafeTensorsFileLoader

    files = sorted(map(str, folder.glob(f"rank-{torch.distributed.get_rank():02}/*")))
    loader = SafeTensorsFileLoader(None, f"cuda:{torch.cuda.current_device()}", nogds=True)
    loader.add_filenames({0: files})
    loader.copy_files_to_device().close()
    loader.close()


def _load_in_fresh_ranks(label, folder, cache):
    """Warm, it loads a second time, which leaves out whatever a process does only once."""
    if label == LIBRARY:  # its default bypasses the page cache
        os.environ["FASTSAFETENSORS_ODIRECT"] = str(int(cache == "cold"))
    results = [_load_once(label, folder, cache == "warm" and label in (AUTOTP, OURS, INT8))]
    if cache == "warm":
        gc.collect()
        torch.cuda.empty_cache()
        torch._C._host_emptyCache()
        torch.distributed.barrier()
        results.append(_load_once(label, folder, False))
    return results


def _pinned_copy_seconds(size):
    """The floor for any loader: the same bytes from pinned memory, all ranks at once."""
    host = torch.empty(2**28, dtype=torch.uint8, pin_memory=True)
    device = host.cuda()
    torch.distributed.barrier()
    started = time.perf_counter()
    for _ in range(size // len(host)):
        device.copy_(host, non_blocking=True)
    torch.cuda.synchronize()
    return (time.perf_counter() - started) * size / (size // len(host) * len(host))


def main(options):
    print(f"The compiled copy is {'in use' if BYPASSES_CACHE else 'not installed'}.")
    layers, shards = options.layers or 40, options.work / "shards"
    source = models.generate(options.work / f"opt-{layers}", models.opt_13b(layers))
    split = [*SHARDPREP, "split", "--model", source, "--tp", TP, "--output", shards]
    (expected,) = launch.in_ranks(1, launch.plain_logits, source, torch.float16)

    def measure(cache, labels):
        runs = {label: [] for label in labels if re.search(options.only, f"{cache} {label}")}
        if not find_spec("fastsafetensors"):
            runs.pop(LIBRARY, None)
        for turn, label in in_shuffled_rounds(runs, options.repeats):
            if (cache == "cold" or label == STOCK) and 2 * turn >= options.repeats:
                continue  # the slow ones run half as often
            folder = source if label in (AUTOTP, STOCK) else shards
            set_cache(folder, cache)
            if label == READ:
                ranks = [[{"seconds": read_all(folder, 4 * TP)}]]
            else:
                ranks = launch.in_ranks(TP, _load_in_fresh_ranks, label, folder, cache)
            runs[label].append(list(zip(*ranks, strict=True)))
            print_progress(cache, label, *map(_seconds, runs[label][-1]))
        _report(f"{cache.capitalize()} page cache, tp={TP}", runs, expected)

    def make_shards(*extra):
        shutil.rmtree(shards, ignore_errors=True)
        seconds, memory = timed([*split, *extra])
        sizes = f"{size_of(source) / 1e9:.2f} GB into {size_of(shards) / 1e9:.2f} GB"
        print(f"\nSplit {sizes} in {seconds:.1f} s, with a peak of {memory:.0f} MB.")

    if re.search(options.only, f"warm {INT8}"):
        make_shards("--quantize", "int8")
        measure("warm", [INT8])
    make_shards()
    measure("warm", [UNCHECKED, OURS, AUTOTP, OUR_CHECKPOINT, STOCK, CAST, LIBRARY])
    share = size_of(shards) // TP
    floor = max(launch.in_ranks(TP, _pinned_copy_seconds, share))
    print(f"\nPinned host-to-device ceiling: {floor:.2f} s, {TP * share / floor / 1e9:.1f} GB/s.")
    measure("cold", [READ, UNCHECKED, OURS, OUR_CHECKPOINT, AUTOTP, LIBRARY])
    shutil.rmtree(shards)


def _seconds(ranks):
    return max(rank["seconds"] for rank in ranks)


def _report(title, runs, expected):
    """`runs[label][launch][load][rank]`. Ratios are to the first row."""
    rows, baselines = [], {}
    for label, launches in runs.items():
        times = ["", "", "", ""]
        for index, loads in enumerate(zip(*launches, strict=True)):
            seconds = [_seconds(ranks) for ranks in loads]
            median = statistics.median(seconds)
            ratio = median / baselines.setdefault(index, median)
            times[2 * index : 2 * index + 2] = spread(seconds), f"{ratio:.2f}"
        rounds = [ranks for loads in launches for ranks in loads]
        rows.append([label, len(launches), *times, *_details(label, rounds, expected)])
    print_table(title, _HEADER, rows)


def _details(label, rounds, expected):
    ranks = [rank for ranks in rounds for rank in ranks]
    cells = [] if label == READ else [f"{max(rank['host'] for rank in ranks):.2f}"]
    if label not in (READ, LIBRARY):
        error = max(launch.error_of(rank["logits"], expected) for rank in ranks)
        if label not in (AUTOTP, STOCK) and not error < 0.15:  # a wrong cut gives 0.3 or more
            sys.exit(f"{label} gives wrong logits: the error is {error}.")
        tokens = [ranks[0]["token"] for ranks in rounds if "token" in ranks[0]]
        cells += [
            f"{max(rank['gpu'] for rank in ranks) / 1e9:.2f}",
            f"{max(rank['gpu'] / rank['weights'] for rank in ranks):.3f}",
            f"{error:.4f}",
            spread(tokens) if tokens else "",
        ]
    return cells
