"""The time for each token at tp=1, with and without a graph, beside plain transformers."""

import re
import shutil
import statistics
import sys
import time
from itertools import pairwise

import torch
import transformers

from benchmarks import launch, models
from benchmarks.measure import (
    SHARDPREP,
    in_shuffled_rounds,
    print_progress,
    print_table,
    spread,
    timed,
)

GRAPH, EAGER = "cuda_graph=True", "no graph"
PLAIN, COMPILED = "plain transformers", "transformers, compiled static cache"
_TOKENS = 48
_HEADER = ["", "ms a token", "over one read", "first call's extra, s", "logit error", "same tokens"]


def _in_bfloat16(name, tensor):
    return {name: tensor.bfloat16()}


def cases(layers):
    """Label -> the source's folder, config and encoding; the split's options; the contenders."""
    dense = "llama", models.llama_3_8b(layers or 32, dtype="bfloat16"), _in_bfloat16
    awq = models.llama_3_8b(layers or 32, dtype="float16", quantization_config=models.AWQ)
    mixture = models.qwen3_30b_a3b(layers or 16)
    mixture.dtype = "bfloat16"
    return {
        "Llama-3-8B, bfloat16": (dense, [], [GRAPH, EAGER, PLAIN, COMPILED]),
        "Llama-3-8B, int8": (dense, ["--quantize", "int8"], [GRAPH]),
        "Llama-3-8B, AWQ": (("awq", awq, models.as_awq), [], [GRAPH]),
        "Qwen3-30B-A3B": (("mixture", mixture, _in_bfloat16), [], [GRAPH, PLAIN, COMPILED]),
    }


def prepare(work, case, layers):
    (name, config, encode), extra, _ = cases(layers)[case]
    source = models.generate(work / f"{name}-{config.num_hidden_layers}", config, encode=encode)
    shards = source.with_name("-".join([source.name, *extra[1:], "tp1"]))
    if not (shards / "shardprep.json").exists():
        timed([*SHARDPREP, "split", "--model", source, "--tp", 1, "--output", shards, *extra])
    return source, shards


class _Clock:
    """A streamer, so it sees each token when a user would."""

    def __init__(self):
        self.moments = []

    def put(self, tokens):
        self.moments.append(time.perf_counter())

    def end(self):
        pass


def model_of(label, folder):
    import shardprep

    if label in (GRAPH, EAGER):
        return shardprep.load(folder, cuda_graph=label == GRAPH).module
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    if label == COMPILED:
        model.generation_config.cache_implementation = "static"
    return model.cuda() if torch.cuda.is_available() else model


def decode(model, **options):
    """The result, and the seconds for each token after the first."""
    clock, prompt = _Clock(), launch.prompt(model.device)
    options |= {"min_new_tokens": _TOKENS, "max_new_tokens": _TOKENS, "streamer": clock}
    made = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    return made, [after - before for before, after in pairwise(clock.moments[1:])]


@torch.no_grad()
def measure(label, folder):
    """Each step's logits are compared with one pass over all tokens, which is never fused."""
    model = model_of(label, folder)
    made, first = decode(model, return_dict_in_generate=True, output_logits=True)
    gaps = decode(model)[1]
    expected = model(made.sequences[:, :-1]).logits[0, -_TOKENS:].float()
    logits = torch.cat(made.logits)
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    return {
        "token": 1000 * statistics.median(gaps),
        "extra": sum(first) - sum(gaps),
        "error": float(((logits - expected).norm(dim=1) / expected.norm(dim=1)).median()),
        "same": int((logits.argmax(1) == expected.argmax(1)).sum()),
        "read": 1000 * size / _bytes_a_second(model.device),
    }


def _bytes_a_second(device):
    """Of the fastest read that torch has: a sum over a large buffer."""
    buffer, times = torch.ones(2**30 if device.type == "cuda" else 2**20, device=device), []
    for _ in range(5):
        started = time.perf_counter()
        buffer.sum().item()
        times.append(time.perf_counter() - started)
    return buffer.nbytes / min(times)


def report(case, runs):
    rows = []
    for label, results in runs.items():
        column = {key: [result[key] for result in results] for key in results[0]}
        token, read = statistics.median(column["token"]), statistics.median(column["read"])
        checks = f"{max(column['error']):.4f}", f"{min(column['same'])} of {_TOKENS}"
        ratio = f"{token / read:.2f} of {read:.2f} ms"
        rows.append([label, spread(column["token"]), ratio, spread(column["extra"]), *checks])
    print_table(f"{case}, tp=1", _HEADER, rows)
    if not all(result["error"] < 0.15 for result in runs.get(GRAPH, ())):
        sys.exit("With a graph, the logits are wrong.")


def main(options):
    for case, (*_, labels) in cases(options.layers).items():
        runs = {label: [] for label in labels if re.search(options.only, f"{case} {label}")}
        if runs:
            source, shards = prepare(options.work, case, options.layers)
            for _, label in in_shuffled_rounds(runs, options.repeats):
                folder = shards if label in (GRAPH, EAGER) else source
                runs[label] += launch.in_ranks(1, measure, label, folder)
                print_progress(case, label, runs[label][-1]["token"] / 1000)
            report(case, runs)
            shutil.rmtree(shards)
