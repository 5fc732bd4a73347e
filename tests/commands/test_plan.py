"""`shardprep plan`."""

import json
import os
import re

import pytest
import torch
import transformers

import shardprep
from support.models import plain_model, read_tensors, write_checkpoint
from support.processes import cli

LLAMA_3_70B = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
)
OPT_13B = transformers.OPTConfig(
    hidden_size=5120, ffn_dim=20480, num_hidden_layers=40, num_attention_heads=40
)
WIZARDCODER_15B = transformers.GPTBigCodeConfig(
    vocab_size=49153, n_embd=6144, n_layer=40, n_head=48, n_positions=8192
)


@pytest.fixture
def config_only(tmp_path):
    def save(config):
        config.dtype = "float16"
        config.save_pretrained(tmp_path)
        return tmp_path

    return save


@pytest.mark.parametrize(
    ("config", "tp", "parameters"),
    [
        (OPT_13B, 4, 12_853_473_280),
        (LLAMA_3_70B, 8, 70_553_706_496),
        (transformers.MixtralConfig(), 4, 46_702_792_704),
        (transformers.DeepseekV3Config(), 8, 671_026_419_200),
    ],
)
def test_real_shapes_divide_evenly(config, tp, parameters, config_only):
    report = shardprep.plan(config_only(config), tp)
    assert report["weight_bytes"] == 2 * parameters
    assert report["options"][0]["rank_bytes"] <= 1.05 / tp * report["weight_bytes"]


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"quantize": "int8"}])
@pytest.mark.parametrize("name", ["opt", "llama_odd", "deepseek_v3", "gemma3", "t5_gated"])
def test_figures_equal_what_split_writes(name, options, tiny, tiny_shards):
    report, shards = shardprep.plan(tiny(name), 2, **options), tiny_shards(name, 2, **options)
    ranks = [read_tensors(shards / f"rank-0{rank}") for rank in range(2)]
    checks = ("shard.hashes.", "shard.digest.")
    sizes = [sum(t.nbytes for n, t in own.items() if not n.startswith(checks)) for own in ranks]
    (option,) = report["options"]
    assert (option["rank_bytes"], option["disk_bytes"]) == (max(sizes), sum(sizes))
    assert sum(kind["count"] for kind in report["tensors"]) == len(ranks[0]) - len(checks)


@pytest.mark.parametrize("name", ["llama", "gpt_bigcode", "falcon40", "deepseek_v3", "qwen3"])
def test_kv_cache_figure_is_what_transformers_stores(name, tiny):
    outputs = plain_model(tiny(name))(torch.tensor([[5, 6, 7]]), use_cache=True)
    (cache,) = [value for value in outputs.values() if isinstance(value, transformers.Cache)]
    stored = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert shardprep.plan(tiny(name), 1)["options"][0]["kv_bytes_per_token"] == stored / 3


@pytest.mark.parametrize(
    ("config", "gpus", "memory", "tp", "replicas"),
    [
        (OPT_13B, 4, "24GB", 2, 2),
        (WIZARDCODER_15B, 2, "22GB", 2, 1),
        (transformers.MistralConfig(), 4, "16GB", 2, 2),
        (transformers.MistralConfig(), 1, "24GiB", 1, 1),
        (LLAMA_3_70B, 8, "40GB", 4, 2),
    ],
)
def test_recommendations(config, gpus, memory, tp, replicas, config_only):
    report = shardprep.plan(config_only(config), gpus=gpus, gpu_memory=memory)
    option = report["options"][tp - 1]
    assert (report["recommended_tp"], option["replicas"]) == (tp, replicas)
    used = option["rank_bytes"] + option["context_tokens"] * option["kv_bytes_per_token"]
    spare = report["gpu_bytes"] - report["headroom_bytes"] - used
    assert 0 <= spare < option["kv_bytes_per_token"]
    assert not any(option["fits"] for option in report["options"][gpus:])


def test_table_json_and_local_gpus(config_only, tmp_path):
    model = config_only(LLAMA_3_70B)
    listing = "".join(f"echo '{index}, GPU-{index}a, 81559'\n" for index in range(4))
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{listing}")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0,GPU-3"}
    table = cli("plan", "--model", model, env=env).stdout
    assert "On 2 x 85.5 GB, keeping 5.3 GB" in table and "use --tp 2" in table
    small = ["plan", "--model", model, "--gpus", 2, "--gpu-memory", "24GB"]
    assert "does not fit. Try 8 such GPUs." in cli(*small).stdout
    assert json.loads(cli(*small, "--json").stdout) == shardprep.plan(
        model, gpus=2, gpu_memory="24GB"
    )
    cuts = " ".join(cli("plan", "--model", model, "--tp", 8).stdout.split())
    assert "model.layers.*.self_attn.o_proj.weight 80 F16 [8192, 8192] axis 1: 1024 each" in cuts


def followed(cure):
    """The arguments of `plan` that a cure changes."""
    flags = {key: int(v) if key == "tp" else v for key, v in re.findall(r"--(\w+) (\w+)", cure)}
    if hardware := re.match(r"(\d+) (?:such GPUs|x (\d+ GB))", cure):
        flags["gpus"] = int(hardware[1])
        flags |= {"gpu_memory": hardware[2]} if hardware[2] else {}
    return flags


@pytest.mark.parametrize(
    ("config", "asked", "cures"),
    [
        (transformers.MixtralConfig(), (None, 1, "80GB", None), ["2 such GPUs", "--quantize int8"]),
        (transformers.MixtralConfig(), (None, 1, "40GB", None), ["3 such GPUs"]),
        (LLAMA_3_70B, (None, 1, "80GB", None), ["2 such GPUs", "--quantize int8"]),
        (LLAMA_3_70B, (1, 2, "90GB", None), ["--tp 2", "--quantize int8"]),
        (LLAMA_3_70B, (8, 1, "40GB", None), ["4 such GPUs with --tp 4"]),
        (
            OPT_13B,
            (None, 1, "32GB", "float32"),
            ["2 such GPUs", "--dtype bfloat16", "--quantize int8"],
        ),
        (
            OPT_13B,
            (None, 1, "15.3GB", "float32"),
            ["4 such GPUs", "--dtype bfloat16 --quantize int8"],
        ),
        (OPT_13B, (None, 2, "1GB", None), ["2 x 17 GB"]),
    ],
)
def test_every_cure_makes_it_fit(config, asked, cures, config_only):
    model, options = (
        config_only(config),
        dict(zip(("tp", "gpus", "gpu_memory", "dtype"), asked, strict=True)),
    )
    assert shardprep.plan(model, **options)["cures"] == cures
    for cure in cures:
        assert shardprep.plan(model, **options | followed(cure))["recommended_tp"]


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_a_dtype_given_only_for_the_text_model(key, tiny, tmp_path):
    text = json.loads((tiny("qwen3_5") / "config.json").read_text())["text_config"]
    text |= {"dtype": None, key: "bfloat16"}
    write_checkpoint(tmp_path, tiny("qwen3_5"), None, dtype=None, text_config=text)
    assert shardprep.plan(tmp_path)["dtype"] == "bfloat16"
