"""Without --dtype, a model runs in the type that `from_pretrained` picks, and keeps its bits."""

import json

import pytest
import torch
import transformers

import shardprep
from support.models import (
    assert_same_tensors,
    auto_class,
    logits_of,
    read_tensors,
    typical_error,
    write_checkpoint,
)
from support.ranks import ROUTES, load_engine

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
# The tiny model, its files' type, its config's keys, its text config's, its first tensor's type.
CASES = {
    "float16 files, bfloat16 config": ("llama", F16, {"dtype": "bfloat16"}, {}, None),
    "bfloat16 files, float16 config": ("llama", BF16, {"torch_dtype": "float16"}, {}, None),
    "float32 files": ("llama", F32, {"torch_dtype": "bfloat16"}, {}, None),
    "float32 config": ("llama", BF16, {"dtype": "float32"}, {}, None),
    "both keys": ("llama", F32, {"dtype": "bfloat16", "torch_dtype": "float16"}, {}, None),
    "a null": ("llama", F16, {"dtype": None, "torch_dtype": "bfloat16"}, {}, None),
    "no key": ("llama", F16, {}, {}, None),
    "no key, mixed files": ("llama", F16, {}, {}, BF16),
    "only nested": ("llava", F16, {}, {"dtype": "bfloat16"}, None),
    "nested differs": ("llava", F32, {"dtype": "bfloat16"}, {"dtype": "float16"}, None),
}


def checkpoint(like, folder, stored, keys, text_keys=None, first=None):
    def with_keys(config, own):
        return {key: value for key, value in config.items() if "dtype" not in key} | own

    tensors = {name: tensor.to(stored) for name, tensor in read_tensors(like).items()}
    tensors[min(tensors)] = tensors[min(tensors)].to(first or stored)
    config = with_keys(json.loads((like / "config.json").read_text()), keys)
    if text_keys:
        config["text_config"] = with_keys(config["text_config"], text_keys)
    (write_checkpoint(folder, like, tensors) / "config.json").write_text(json.dumps(config))
    return folder


def by_default(folder):
    return auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder)


@pytest.mark.parametrize("case", CASES)
def test_the_type_is_that_of_from_pretrained(case, tiny, tmp_path):
    name, *how = CASES[case]
    published = shardprep.merge(tiny(name), tmp_path / "published")
    source = checkpoint(published, tmp_path / "source", *how)
    expected = by_default(source).dtype
    shards = shardprep.split(shardprep.split(source, 2, tmp_path / "two"), 1, tmp_path / "one")
    for report in (shardprep.plan(source), shardprep.info(shards)):
        assert getattr(torch, report["dtype"]) == expected
    merged = shardprep.merge(shards, tmp_path / "merged")
    assert_same_tensors(read_tensors(merged), read_tensors(source))
    assert by_default(merged).dtype == expected
    before, after = (json.loads((f / "config.json").read_text()) for f in (source, merged))
    assert after.get("text_config") == before.get("text_config")


def test_plan_sizes_memory_in_the_type_that_runs(tiny, tmp_path):
    source = checkpoint(tiny("llama"), tmp_path, BF16, {"dtype": "float32"})
    report, (wide,) = shardprep.plan(source, 2), shardprep.plan(tiny("llama"), 2)["options"]
    assert report["options"] == [wide | {"disk_bytes": wide["disk_bytes"] // 2}]
    assert "stored as bfloat16 and stay so, but will run in float32" in report["notes"][0]


def dtype_and_logits(route, shards):
    model = load_engine(route, shards).module
    return {parameter.dtype for parameter in model.parameters()}, logits_of(model)


def test_float16_files_run_in_their_configs_bfloat16(tiny, ranks, tmp_path):
    source = checkpoint(tiny("llama"), tmp_path / "source", F16, {"dtype": "bfloat16"})
    shards = shardprep.split(source, 2, tmp_path / "shards")
    exact = logits_of(by_default(source).float())
    error = typical_error(logits_of(by_default(source)), exact)
    for route in ROUTES:
        for types, logits in ranks(2).run(dtype_and_logits, route, shards):
            assert types == {BF16} and typical_error(logits, exact) < 1.25 * error


def test_verify_notices_shards_that_run_in_another_type(tiny, tiny_shards, tmp_path, capsys):
    source = checkpoint(tiny("llama"), tmp_path, F32, {"dtype": "bfloat16"})
    shardprep.verify(tiny_shards("llama", 2), source=source)
    assert "these shards run in float32, and from_pretrained" in capsys.readouterr().err
