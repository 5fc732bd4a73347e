"""The room that quantized shards of real shapes take at tp=8, on disk and on a GPU."""

import gc
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import transformers

import shardprep
from benchmarks import launch, models
from benchmarks.measure import SHARDPREP, print_table, size_of, timed

TP = 8
_RIGHT = 0.05  # as in the split suite
_VOCABULARY = 1024  # a real one, in floats, would hide a few layers' overhead


def cases(layers):
    """Label -> the config, and how its tensors are stored."""
    llama = partial(
        transformers.LlamaConfig,
        hidden_size=8192,
        intermediate_size=28672,
        num_attention_heads=64,
        num_key_value_heads=8,
        num_hidden_layers=layers,
    )
    deepseek = transformers.DeepseekV3Config(
        num_hidden_layers=1,
        first_k_dense_replace=0,
        n_routed_experts=32,
        quantization_config=models.FP8,
    )
    return {
        "Llama-3-70B, FP8 by block": (llama(quantization_config=models.FP8), models.as_fp8),
        "Llama-3-70B, AWQ": (llama(quantization_config=models.AWQ), models.as_awq),
        "Llama-3-70B, GPTQ act-order": (llama(quantization_config=models.GPTQ), models.as_gptq),
        "Llama-3-70B, NVFP4": (llama(quantization_config=models.NVFP4), models.as_nvfp4),
        "DeepSeek-V3, 32 experts, FP8 by block": (deepseek, models.as_fp8),
        "gpt-oss-20b, MXFP4": (models.gpt_oss_20b(layers), models.as_mxfp4),
    }


def _prepare(folder, config, encode):
    config.vocab_size, config.dtype = _VOCABULARY, "float16"
    source = models.generate(folder / "source", config, encode=encode)
    timed([*SHARDPREP, "split", "--model", source, "--tp", TP, "--output", folder / "shards"])


@torch.no_grad()
def _logits(model):
    return model(launch.prompt(model.device) % _VOCABULARY).logits.cpu()


def _expected(folder):
    floats = shardprep.merge(folder / "shards", folder / "floats", dtype="bfloat16")
    model = transformers.AutoModelForCausalLM.from_pretrained(floats)
    return _logits(model.to(torch.accelerator.current_accelerator(), torch.float32))


def _held_and_logits(folders, with_logits):
    results = []
    for folder in folders:
        gc.collect()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        model = shardprep.load(folder / "shards", dtype="bfloat16").module
        held, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
        results.append((held - before, peak - before, with_logits and _logits(model).float()))
        del model
    return results


def _check_logits(label, folder, by_rank):
    """The median over tokens: in bfloat16 a mixture routes the odd token differently."""
    (expected,) = launch.in_ranks(1, _expected, folder)
    error = max(((x - expected).norm(dim=-1) / expected.norm(dim=-1)).median() for x in by_rank)
    print(f"{label}: logits within {error:.3f} of the dequantized model's")
    if not error < _RIGHT:
        sys.exit("They are wrong.")


def main(options):
    chosen, with_logits = cases(options.layers or 1), bool(re.search(options.only, "logits"))
    folders = [options.work / "packed" / str(number) for number in range(len(chosen))]
    with ThreadPoolExecutor(len(folders)) as pool:
        list(pool.map(_prepare, folders, *zip(*chosen.values(), strict=True)))
    by_rank = launch.in_ranks(TP, _held_and_logits, folders, with_logits)
    rows, checks = [], []
    for label, folder, *ranks in zip(chosen, folders, *by_rank, strict=True):
        files = [size_of(folder / "shards" / f"rank-{rank:02}") for rank in range(TP)]
        held, peak, logits = zip(*ranks, strict=True)
        on_disk = sum(files) / size_of(folder / "source")
        on_gpu = [max(a / b for a, b in zip(used, files, strict=True)) for used in (held, peak)]
        rows.append([label, *(f"{ratio:.3f}" for ratio in (on_disk, *on_gpu))])
        checks.append((label, folder, logits))
    header = ["", "shards over source", "GPU memory over files", "at its peak"]
    print_table(f"Quantized shards at tp={TP}, on the worst rank", header, rows)
    for check in checks if with_logits else ():
        _check_logits(*check)
    shutil.rmtree(options.work / "packed")
