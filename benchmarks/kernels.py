"""Products with packed weights on a GPU, replayed as graphs, beside bfloat16 and other kernels."""

import re
import statistics
import sys
import time
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
from torch.nn import functional

from benchmarks.kernel_peers import PEERS
from benchmarks.measure import print_table
from shardprep.ops import plain
from shardprep.ops.experts import PackedExperts
from shardprep.ops.linear import PackedLinear

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.packed_weights import random_weight

LLAMA_3_8B = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
TOKENS = (1, 16, 64, 256, 1024)
LAYERS = 2  # so that over 200 MB pass through the L2 cache between two uses of a weight
ROUTINGS = 8  # likewise, a mixture's calls each choose other experts
FORMS = [
    *("int8", "FP8 by channel", "FP8 by block", "GPTQ 8", "MXFP8"),
    *("AWQ", "w4a16", "MXFP4", "NVFP4", "GPTQ act-order", "GPTQ act-order, cut"),
]
# name: model type, class, experts, of which chosen, hidden size, inner size, forms
MIXTURES = {
    "Qwen3-30B-A3B": (
        *("qwen3_moe", "Qwen3MoeExperts", 128, 8, 2048, 768),
        ["float", "FP8 by block", "AWQ", "NVFP4"],
    ),
    "gpt-oss-20b": ("gpt_oss", "GptOssExperts", 32, 4, 2880, 2880, ["float", "MXFP4"]),
}


def microseconds(calls, repeats):
    """The median time of one replay of all the calls."""
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(3 * repeats + 2)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return 1000 * statistics.median(map(torch.cuda.Event.elapsed_time, marks[1:], marks[2:]))


def randn(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def cells(times, baseline):
    return [f"{time:.0f} ({time / base:.2f})" for time, base in zip(times, baseline, strict=True)]


def as_bfloat16(weight):
    return partial(functional.linear, weight=plain.dequantize(weight, torch.bfloat16)[0])


def dense_contenders():
    """Label, form, and a function from a weight to its product."""
    yield "bfloat16", "float", as_bfloat16
    for form in FORMS:
        yield form, form, PackedLinear
    for form in ("FP8 by channel", "FP8 by block"):
        yield f"{form}, rounded activations", form, partial(PackedLinear, round_activations=True)
    for (library, form), build in PEERS.items():
        yield f"{library}: {form}", form, build


def dense(options):
    rows, baseline = [], None
    for label, form, build in dense_contenders():
        if baseline and not re.search(options.only, label):
            continue
        forms = 2 * [form.removesuffix(", cut"), form]  # only two are cut along their inputs
        layer = list(zip(forms, LLAMA_3_8B, strict=True))
        weights = [random_weight(name, 1, *shape, "cuda") for name, shape in LAYERS * layer]
        try:
            products = [build(weight) for weight in weights]
        except ImportError as error:
            print(f"{label}: skipped, since {error.name} is not installed", file=sys.stderr)
            continue
        times, started = [], time.perf_counter()
        for tokens in TOKENS:
            inputs = [randn(tokens, weight.inputs) for weight in weights]
            calls = list(map(partial, products, inputs))
            times.append(microseconds(calls, options.repeats) / LAYERS)
        exact = plain.dense(inputs[0].float(), weights[0], None)
        error = (calls[0]() - exact).norm() / exact.norm()
        baseline = baseline or times
        seconds = time.perf_counter() - started
        rows.append([label, *cells(times, baseline), f"{error:.4f}", f"{seconds:.0f}"])
        print(*rows[-1], sep=" | ", file=sys.stderr)
    header = ["Tokens", *TOKENS, "Error", "Seconds, with compiling"]
    print_table("A Llama-3-8B layer's four linears: microseconds (and over bfloat16)", header, rows)


def mixture(name, options):
    model_type, class_name, experts, top_k, hidden, inner, forms = MIXTURES[name]
    if not re.search(options.only, name):
        return
    config = import_module("transformers").AutoConfig.for_model(model_type)
    config.num_experts = config.num_local_experts = experts
    config.hidden_size, config._experts_implementation = hidden, "grouped_mm"
    config.intermediate_size = config.moe_intermediate_size = inner
    code = import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    rows, baseline = [], None
    for form in [None, *forms]:
        with torch.device("cuda"):
            module = getattr(code, class_name)(config).bfloat16()
        for parameter in module.parameters():
            parameter.normal_(std=0.02)
        if form:
            up = random_weight(form, experts, 2 * inner, hidden, "cuda")
            module = PackedExperts(module, up, random_weight(form, experts, hidden, inner, "cuda"))
        times = []
        for tokens in TOKENS:
            torch.manual_seed(tokens)
            routings = [randn(tokens, experts).softmax(-1).topk(top_k) for _ in range(ROUTINGS)]
            calls = [partial(module, randn(tokens, hidden), *best[::-1]) for best in routings]
            times.append(microseconds(calls, options.repeats) / ROUTINGS)
        baseline = baseline or times
        rows.append([form or "transformers' grouped_mm", *cells(times, baseline)])
    print_table(f"One layer's experts of {name}: microseconds", ["Tokens", *TOKENS], rows)


@torch.no_grad()
def main(options):
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    dense(options)
    for name in MIXTURES:
        mixture(name, options)
