"""Score a small multiple-choice task with lm-eval through the server, and with plain transformers.

python scripts/serve_lm_eval.py WORK [--model MODEL]

WORK gets float32 shards for tp=2, the task, and a virtual environment for lm-eval, which is large.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from serve_soak import serving

import shardprep

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Peru": "Lima",
    "Iceland": "Reykjavík",
    "Burkina Faso": "Ouagadougou",
    "Australia": "Canberra",
    "Brazil": "Brasília",
    "Malaysia": "Kuala Lumpur",
}
TOLERANCE = 1e-3


def install(folder):
    if not (folder / "bin/lm_eval").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        packages = ["lm-eval[api]==0.4.13", f"transformers=={transformers.__version__}"]
        subprocess.run([folder / "bin/pip", "install", "--quiet", *packages], check=True)
    return folder / "bin/lm_eval"


def write_task(folder):
    cities, data = list(CAPITALS.values()), folder / "capitals.jsonl"
    with data.open("w") as file:
        for index, country in enumerate(CAPITALS):
            choices = (cities * 2)[index : index + 4]
            print(
                json.dumps({"text": f"The capital of {country} is", "choices": choices}), file=file
            )
    task = {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "capitals.yaml").write_text(json.dumps(task))


def through_the_server(lm_eval, shards, folder):
    with serving(str(shards), ["--replicas", "2", "--cache-tokens", "4096"]) as (_, url):
        client = f"model=model,base_url={url}/v1/completions,tokenizer={shards},num_concurrent=4"
        command = [lm_eval, "--model", "local-completions", "--model_args", client]
        command += ["--tasks", "capitals", "--include_path", folder, "--batch_size", "4"]
        command += ["--log_samples", "--output_path", folder]
        offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache")}
        subprocess.run(command, check=True, env=os.environ | offline)
    [samples] = folder.rglob("samples_*.jsonl")
    return list(map(json.loads, samples.read_text().splitlines()))


@torch.no_grad()
def compare(model_id, samples):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_id)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    errors, right = [], 0
    for sample in samples:
        text, scores = sample["doc"]["text"], []
        start = len(tokenizer.encode(text))
        for choice, given in zip(sample["doc"]["choices"], sample["filtered_resps"], strict=True):
            ids = torch.tensor(tokenizer.encode(f"{text} {choice}"))
            logprobs = model(ids[None]).logits[0, start - 1 : -1].log_softmax(-1)
            scores.append(logprobs.gather(1, ids[start:, None]).sum().item())
            errors.append(abs(scores[-1] - float(given[0])))
            assert str(given[1]) == str(logprobs.argmax(-1).equal(ids[start:]))
        assert sample["acc"] == (scores[0] == max(scores))
        right += sample["acc"]
    print(f"Both get {right:.0f} of {len(samples)} right.")
    print(f"{len(errors)} log-likelihoods differ by at most {max(errors):.1e}.")
    assert len(samples) == len(CAPITALS) and max(errors) < TOLERANCE


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    work = options.work.absolute()
    program = install(work / "lm-eval")
    split = shardprep.split(options.model, 2, work / "shards", dtype="float32", download=True)
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        write_task(Path(scratch))
        compare(options.model, through_the_server(program, split, Path(scratch)))
