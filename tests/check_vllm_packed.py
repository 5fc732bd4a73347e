"""Check on a GPU that an installed vLLM holds `--quantize` shards in 8 bits, and computes rightly.

python tests/check_vllm_packed.py SHARDS [--ranks N] [--engine JSON] [--reload]

The ranks share the first GPU. The reference is the dequantized model in plain transformers, in
float32. vLLM may be at most three times as far from it as transformers is in bfloat16.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from check_vllm_tokens import SMALL

import shardprep

PROMPTS = [list(range(7 + i, 100, 1 + i)) for i in range(3)]


def unpacked(model):
    """The layers' linears and experts that are not in 8 bits, or that would round activations."""
    found, count = [], 0
    for name, layer in model.named_modules():
        if name.endswith("_proj") or type(layer).__name__ == "RoutedExperts":
            largest = max(layer.parameters(recurse=False), key=torch.numel)
            rounds = getattr(
                getattr(layer.quant_method, "moe_quant_config", None), "quant_dtype", 0
            )
            found += [name] * bool(largest.dtype != torch.int32 or rounds)  # as kernels repack them
            count += 1
    return found if count else ["no layer was found"]


def spoil(model):
    for name, parameter in model.named_parameters():
        if "weight" in name:
            parameter.data.zero_()


def generate(options):
    os.environ.update(NCCL_HOSTID=f"rank-{os.environ['RANK']}", LOCAL_RANK="0")
    from vllm import LLM, SamplingParams

    wanted = {"skip_tokenizer_init": True, "load_format": "shardprep", "max_logprobs": -1}
    engine = LLM(options.shards, **SMALL | wanted | options.engine)
    sampling = SamplingParams(temperature=0, logprobs=-1, ignore_eos=True, detokenize=False)

    def answers():
        made = engine.generate([{"prompt_token_ids": one} for one in PROMPTS], sampling)
        return [
            [list(one.token_ids), [[s[t].logprob for t in sorted(s)] for s in one.logprobs]]
            for one in (each.outputs[0] for each in made)
        ]

    results = {"unpacked": engine.apply_model(unpacked)[0], "answers": [answers()]}
    yield results
    if options.reload:
        engine.apply_model(spoil)
        engine.reset_prefix_cache()
        engine.collective_rpc("reload_weights")
        results["answers"].append(answers())
        yield results


def errors(shards, runs):
    """For each run, vLLM's mean error in log-probability, and that of transformers in bfloat16."""
    from transformers import AutoModelForCausalLM

    with tempfile.TemporaryDirectory() as scratch:
        merged = shardprep.merge(shards, Path(scratch, "merged"), dtype="float32")
        exact, narrow = (
            AutoModelForCausalLM.from_pretrained(merged, dtype=dtype)
            for dtype in (torch.float32, torch.bfloat16)
        )
        for answers in runs:
            theirs, usual = [], []
            for prompt, (tokens, scores) in zip(PROMPTS, answers, strict=True):
                ids = torch.tensor([prompt + tokens[:-1]])
                expected, rounded = (
                    model(ids).logits[0, len(prompt) - 1 :].detach().float().log_softmax(-1)
                    for model in (exact, narrow)
                )
                theirs.append((torch.tensor(scores) - expected).abs().mean())
                usual.append((rounded - expected).abs().mean())
            yield float(torch.stack(theirs).mean()), float(torch.stack(usual).mean())


def main(options):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr", "127.0.0.1", "--nproc-per-node", str(options.ranks), __file__]
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report")
        status = subprocess.run([*torchrun, *sys.argv[1:], "--report", report]).returncode
        if not report.exists():
            sys.exit("vLLM failed.")
        results = json.loads(report.read_text())
    print(f"{options.shards}: not in 8 bits: {results['unpacked'] or 'nothing'}")
    is_right = not results["unpacked"]
    for theirs, usual in errors(options.shards, results["answers"]):
        print(f"Mean error in log-probability: vLLM {theirs:.4f}, bfloat16 {usual:.4f}")
        is_right &= theirs <= 3 * usual
    sys.exit("vLLM failed." if status else None if is_right else "WRONG")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shards")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--engine", type=json.loads, default={}, help="arguments of vllm.LLM")
    parser.add_argument("--reload", action="store_true", help="check again after a reload")
    parser.add_argument("--report", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.report:
        main(options)
    for results in generate(options):
        if os.environ["RANK"] == "0":
            options.report.write_text(json.dumps(results))
    os._exit(0)
