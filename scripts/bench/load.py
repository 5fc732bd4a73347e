"""From the call to a ready engine on a GPU, then decoding, against DeepSpeed's own routes."""

import re
import shutil
import statistics
import sys
import time
from collections import defaultdict
from importlib.util import find_spec

import torch

from bench import launch, models
from bench.measure import SHARDPREP, print_table, read_all, set_cache, size_of, spread, timed

TP = 4
AUTOTP, STOCK = "from_pretrained, then AutoTP", "DeepSpeed's checkpoint= on the original files"
OURS, OUR_CHECKPOINT = "shardprep.load", "checkpoint= on shards"
CAST, INT8, READ = "shardprep.load(dtype=bfloat16)", "shardprep.load, int8", "plain parallel read"
LIBRARY = "fastsafetensors, files to GPU only"
_NEW_TOKENS = 16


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
    return shardprep.load(folder, dtype=torch.bfloat16 if label == CAST else dtype)


def _load_and_decode(label, folder, decode):
    with launch.HostMemory() as host:
        started = time.perf_counter()
        model = make_engine(label, folder).module
        torch.cuda.synchronize()
        seconds = time.perf_counter() - started
    result = {
        "seconds": seconds,
        "host": host.growth,
        "gpu": torch.cuda.max_memory_allocated(),
        "weights": sum(parameter.nbytes for parameter in model.parameters()),
        "logits": launch.logits_of(model),
    }
    for count in (2, _NEW_TOKENS) if decode else ():
        started = time.perf_counter()
        model.generate(launch.prompt("cuda"), min_new_tokens=count, max_new_tokens=count)
        result["token"] = 1000 * (time.perf_counter() - started) / count
    return result


def _read_with_fastsafetensors(folder):
    """Only the rank's files to the GPU: no model and no engine."""
    from fastsafetensors import fastsafe_open

    files = sorted(map(str, folder.glob(f"rank-{torch.distributed.get_rank():02}/*")))
    device = f"cuda:{torch.cuda.current_device()}"
    with launch.HostMemory() as host:
        started = time.perf_counter()
        with fastsafe_open(files, device=device, nogds=True):
            torch.cuda.synchronize()
            seconds = time.perf_counter() - started
    return {"seconds": seconds, "host": host.growth}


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
    layers, shards = options.layers or 40, options.work / "shards"
    source = models.generate(options.work / f"opt-{layers}", models.opt_13b(layers))
    split = [*SHARDPREP, "split", "--model", source, "--tp", TP, "--output", shards]
    shutil.rmtree(shards, ignore_errors=True)
    seconds, memory = timed(split)
    print(f"Split {size_of(source) / 1e9:.1f} GB in {seconds:.1f} s and {memory:.0f} MB.")
    (expected,) = launch.in_ranks(1, launch.plain_logits, source, torch.float16)

    def measure(cache, labels):
        runs = defaultdict(list)
        labels = [label for label in labels if re.search(options.only, f"{cache} {label}")]
        for _ in range(options.repeats):
            for label in labels:
                folder = source if label in (AUTOTP, STOCK) else shards
                set_cache(folder, cache)
                if label == READ:
                    runs[label].append([{"seconds": read_all(folder, 4 * TP)}])
                elif label == LIBRARY:
                    runs[label].append(launch.in_ranks(TP, _read_with_fastsafetensors, folder))
                else:
                    decode = cache == "warm" and label in (AUTOTP, OURS, INT8)
                    runs[label].append(launch.in_ranks(TP, _load_and_decode, label, folder, decode))
        _report(f"{cache.capitalize()} page cache, tp={TP}", runs, expected)

    measure(
        "warm",
        [
            OURS,
            OUR_CHECKPOINT,
            CAST,
            AUTOTP,
            STOCK,
            *[LIBRARY] * bool(find_spec("fastsafetensors")),
        ],
    )
    share = size_of(shards) // TP
    floor = max(launch.in_ranks(TP, _pinned_copy_seconds, share))
    print(f"\nPinned host-to-device ceiling: {floor:.2f} s, {TP * share / floor / 1e9:.1f} GB/s.")
    measure("cold", [READ, OURS, OUR_CHECKPOINT, AUTOTP])
    if re.search(options.only, f"warm {INT8}"):
        timed([*split, "--quantize", "int8", "--force"])
        print(f"\nint8 files over float16 files: {size_of(shards) / (TP * share):.3f}")
        measure("warm", [INT8])
    shutil.rmtree(shards)


def _report(title, runs, expected):
    rows, wrong = [], False
    for label, launches in runs.items():
        ranks = [rank for results in launches for rank in results]
        seconds = [max(rank["seconds"] for rank in results) for results in launches]
        first = statistics.median(max(r["seconds"] for r in x) for x in next(iter(runs.values())))
        row = [label, spread(seconds), f"{statistics.median(seconds) / first:.2f}"]
        if label == LIBRARY:
            row.append(f"{max(rank['host'] for rank in ranks):.2f}")
        elif label != READ:
            error = max(launch.error_of(rank["logits"], expected) for rank in ranks)
            wrong |= label not in (AUTOTP, STOCK) and not error < 0.1
            row += [
                f"{max(rank['host'] for rank in ranks):.2f}",
                f"{max(rank['gpu'] for rank in ranks) / 1e9:.2f}",
                f"{max(rank['gpu'] / rank['weights'] for rank in ranks):.3f}",
                f"{error:.4f}",
                spread([x[0]["token"] for x in launches]) if "token" in ranks[0] else "",
            ]
        rows.append(row)
    header = [
        "",
        "seconds",
        "ratio",
        "host GB",
        "GPU GB",
        "over weights",
        "logit error",
        "ms/token",
    ]
    print_table(title, header, rows)
    if wrong:
        sys.exit("Some of shardprep's logits are wrong.")
