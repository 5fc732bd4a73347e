"""Host memory while loading with a cast, which makes AutoTP's every rank hold the whole model."""

import re
import sys

import torch

from benchmarks import launch, load, models
from benchmarks.measure import HostMemory, print_table, size_of


def _load_with_a_cast(label, folder):
    with HostMemory() as host:
        model = load.make_model(label, folder, torch.bfloat16)
    return host.growth, launch.logits_of(model)


def main(options):
    layers = options.layers or 5
    source = models.generate(options.work / f"llama-70b-{layers}", models.llama_70b(layers))
    folders = dict.fromkeys((load.AUTOTP, load.TP_PLAN, load.UNSPLIT), source)
    folders |= dict.fromkeys((load.OURS, load.OUR_CHECKPOINT), models.shards_of(source, load.TP))
    (expected,) = launch.in_ranks(1, launch.plain_logits, source, torch.bfloat16)
    rows, size = [], size_of(source) / 1e9
    for label, folder in folders.items():
        if re.search(options.only, label):
            ranks = launch.in_ranks(load.TP, _load_with_a_cast, label, folder)
            growth = sum(growth for growth, _ in ranks)
            error = max(launch.error_of(logits, expected) for _, logits in ranks)
            print(label, growth, error, file=sys.stderr)
            if not error < launch.RIGHT:
                sys.exit(f"{label} gives wrong logits: the error is {error}.")
            rows.append([label, f"{growth:.1f}", f"{growth / size:.2f}", f"{error:.4f}"])
    title = f"{size:.1f} GB of float16, loaded as bfloat16 by {load.TP} ranks"
    print_table(
        title, ["", "peak private GB, all ranks", "copies of the model", "logit error"], rows
    )
