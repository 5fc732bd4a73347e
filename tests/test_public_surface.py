"""What programs were written against. A release may add to it, and never takes away."""

import inspect
import json

import pytest

import shardprep
from shardprep.cli import commands

LOADING = "path, *, dtype=None, revision=None, token=None, cache_dir=None, attn_implementation=None"
SIGNATURES = {
    "plan": "model, tp=None, *, gpus=None, gpu_memory=None, dtype=None, quantize=None, "
    "revision=None",
    "split": "model, tp, output=None, *, dtype=None, revision=None, max_part_size='5GB', "
    "quantize=None, adapter=None, tokenizer=None, layout='default', format='safetensors', "
    "download=False, push=None, force=False",
    "verify": "shards, *, source=None, adapter=None, ranks=None",
    "merge": "shards, output, *, max_part_size='5GB', force=False",
    "push": "shards, repo, *, public=False, branch=None, force=False",
    "generate": "shards, prompt, *, max_new_tokens=128, raw=False, revision=None",
    "Shards": LOADING,
    "load": f"{LOADING}, verify=True",
}
FLAGS = {
    "plan": "--model --tp --gpus --gpu-memory --dtype --quantize --revision --json",
    "split": "--model --tp --output --dtype --quantize --revision --max-part-size --adapter "
    "--tokenizer --layout --format --download --push --force",
    "verify": "shards --source --adapter --rank",
    "merge": "shards --output --max-part-size --force",
    "push": "shards repo --public --branch --force",
    "generate": "shards --prompt --max-new-tokens --raw --revision",
}
REPORT = (
    "model model_type dtype quantize weight_bytes largest_tp gpus gpu_bytes headroom_bytes "
    "recommended_tp options tensors notes"
)
OPTION = "tp rank_bytes kv_bytes_per_token disk_bytes fits replicas context_tokens"
TENSOR = "name count dtype shape axis rank_sizes"
MANIFEST = (
    "format written_by layout tp dtype steps quantize source licence recipe tied files "
    "cuts tensors checksum"
)


def test_names():
    assert {*SIGNATURES, "ShardprepError", "__version__"} <= set(shardprep.__all__)
    assert issubclass(shardprep.ShardprepError, Exception)


@pytest.mark.parametrize("name", SIGNATURES)
def test_arguments(name):
    released = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None")).parameters
    current = inspect.signature(getattr(shardprep, name)).parameters
    for position, old in enumerate(released.values()):
        assert current[old.name].replace(annotation=old.empty) == old
        assert old.kind is old.KEYWORD_ONLY or list(current)[position] == old.name
    assert all(new.default is not new.empty for key, new in current.items() if key not in released)


@pytest.mark.parametrize("name", FLAGS)
def test_flags(name):
    current = {flag for option in commands.commands[name].params for flag in option.opts}
    assert set(FLAGS[name].split()) <= current


def test_json_keys(tiny, tiny_shards):
    report = shardprep.plan(tiny("llama"), 2, gpus=2, gpu_memory="8GB")
    manifest = json.loads((tiny_shards("llama", 2) / "shardprep.json").read_text())
    found = report, report["options"][0], report["tensors"][0], manifest
    for keys, fields in zip((REPORT, OPTION, TENSOR, MANIFEST), found, strict=True):
        assert set(keys.split()) <= fields.keys()


def attributes_of(folder):
    shards = shardprep.Shards(folder)
    return {name for name in dir(shards) if name[0] != "_"}, set(shards.options)


def test_the_attributes_of_shards(ranks, tiny_shards):
    names = "checkpoint options device rank group replica replicas empty_model tokenizer"
    options = "base_dir tensor_parallel dtype max_out_tokens injection_policy"
    for attributes, keys in ranks(2).run(attributes_of, tiny_shards("llama", 2)):
        assert set(names.split()) <= attributes and set(options.split()) <= keys
