"""What the engines don't allow, or what is not proved in them, is refused before writing."""

import pytest
import torch

import shardprep
from shardprep.commands.reports import plan_table
from support.engine_kinds import SIZES, quantize_for_engines
from support.models import read_tensors, write_checkpoint
from support.quantized import quantize


def refusal(source, tmp_path, tp=2, layout="vllm", **options):
    """`plan` and `split` give the same."""
    with pytest.raises(shardprep.ShardprepError) as planning:
        shardprep.plan(source, tp, layout=layout, **options)
    with pytest.raises(shardprep.ShardprepError) as splitting:
        shardprep.split(source, tp, tmp_path / "refused", layout=layout, **options)
    assert str(planning.value) == str(splitting.value) and not (tmp_path / "refused").exists()
    return str(splitting.value)


@pytest.mark.parametrize(
    ("name", "changes", "tp", "cause", "allowed"),
    [
        ("llama", {}, 3, "the 8 attention heads", [1, 2, 4, 8]),
        ("llama", {}, 16, "the 8 attention heads", [1, 2, 4, 8]),
        ("llama_odd", {"num_attention_heads": 6}, 2, "the 3 key/value heads", [1]),
        ("llama_odd", {}, 3, "the padded vocabulary, 512", [1]),
        ("qwen2_moe", {}, 8, "an MLP's width, 100", [1, 2, 4]),
        ("qwen3_moe", {}, 8, "more than the 4 experts", [1, 2, 4]),
        ("gpt_oss", {}, 8, "the 4 key/value heads", [1, 2, 4]),
    ],
)
def test_a_tp_that_vllm_does_not_allow(name, changes, tp, cause, allowed, tiny, tmp_path):
    source = tiny(name, **changes)
    problem, _, cure = refusal(source, tmp_path, tp).partition("It allows ")
    assert cause in problem
    assert [int(size) for size in cure[:-1].replace(" or ", ",").split(",")] == allowed
    assert [option["tp"] for option in shardprep.plan(source, layout="vllm")["options"]] == allowed
    shardprep.split(source, allowed[-1], tmp_path / "shards", layout="vllm")


def test_plan_gives_the_sizes_that_are_written(tiny, tiny_shards):
    report = shardprep.plan(tiny("llama_odd"), 3, layout="sglang")
    assert "tp can be 1, 3." in plan_table(report)
    names = {row["name"] for row in report["tensors"]}
    assert {"model.layers.*.self_attn.k_proj.weight", "lm_head.weight (filler)"} <= names
    folder = tiny_shards("llama_odd", 3, layout="sglang")
    stored = [read_tensors(folder, f"model-tp3-rank-{rank}-*").values() for rank in range(3)]
    assert report["options"][0]["disk_bytes"] == sum(t.nbytes for own in stored for t in own)


def test_plan_offers_only_cures_that_the_layout_takes(tiny):
    hardware = {"gpus": 3, "gpu_memory": int((10**9 + 800_000) / 0.95)}
    assert "--quantize int8" in shardprep.plan(tiny("llama"), 2, **hardware)["cures"]
    cures = shardprep.plan(tiny("llama"), layout="vllm", **hardware)["cures"]
    assert cures == ["4 such GPUs", "--dtype bfloat16"]


@pytest.mark.parametrize(
    ("name", "changes", "layout", "words"),
    [
        ("gpt2", {}, "vllm", "not proved for gpt2. It takes cohere,"),
        ("gemma", {}, "sglang", "not proved for gemma. It takes"),
        ("llama_mqa", {}, "sglang", "llama with model.layers.0.mlp.down_proj.bias"),
        ("llama", {"hidden_act": "prelu"}, "vllm", "act_fn.weight"),
        ("granite", {"attention_bias": True}, "sglang", "o_proj.bias"),
        ("gemma2", {"tie_word_embeddings": False}, "vllm", "an untied head"),
        ("mixtral", {"tie_word_embeddings": True}, "sglang", "a tied head"),
        ("gpt_oss", {"attention_bias": False}, "vllm", "without o_proj.bias"),
    ],
)
def test_a_model_that_is_not_proved(name, changes, layout, words, tiny, tmp_path):
    assert words in refusal(tiny(name, **changes), tmp_path, layout=layout)


def test_a_bare_model(tiny, tmp_path):
    like = tiny("llama_tied")
    source = write_checkpoint(tmp_path, like, read_tensors(like), architectures=["LlamaModel"])
    assert "without a language-modelling head" in refusal(source, tmp_path)


def test_joined_weights_of_different_types(tiny, tmp_path):
    tensors, name = read_tensors(tiny("llama")), "model.layers.1.self_attn.k_proj.weight"
    source = write_checkpoint(tmp_path / "a", tiny("llama"), tensors | {name: tensors[name].half()})
    assert "different types. Choose one with --dtype" in refusal(source, tmp_path)
    shardprep.split(source, 2, tmp_path / "shards", layout="vllm", dtype="float16")


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("fp8 block", "FP8 by blocks of 64 x 64. It keeps"),
        ("fbgemm", "fbgemm_fp8 FP8 by channel"),
        ("gptq act-order", "GPTQ with act-order"),
        ("gptq8", "GPTQ at 8 bits"),
        ("gptq", "GPTQ without sym"),
        ("ct w4a16", "compressed-tensors int4"),
        ("modelopt nvfp4", "settings are not config.json's"),
    ],
)
def test_an_encoding_that_is_not_proved(kind, words, tiny, tmp_path):
    source, _ = quantize(tiny("qwen2", **SIZES), tmp_path, kind)
    message = refusal(source, tmp_path)
    assert words in message and "--dtype bfloat16" in message
    shardprep.split(source, 2, tmp_path / "shards", layout="vllm", dtype="bfloat16")


def test_a_proved_encoding_where_it_is_not(tiny, tmp_path):
    def made(name, kind, **options):
        return quantize_for_engines(tiny(name, **SIZES), tmp_path / name, kind, **options)

    assert "--quantize int8" in refusal(tiny("llama"), tmp_path, quantize="int8")
    assert "for AWQ weights" in refusal(made("qwen2", "AWQ"), tmp_path, layout="sglang")
    assert "AWQ in a mixture's experts" in refusal(made("mixtral", "AWQ"), tmp_path)
    assert "a quantized phi3" in refusal(made("phi3", "AWQ"), tmp_path)
    assert "not all quantized alike" in refusal(
        made("qwen2", "AWQ", pattern=r"q_proj\.w"), tmp_path
    )
    some = made("qwen2", "GPTQ", pattern=r"0\.mlp\..*weight")
    assert "only some of the layers" in refusal(some, tmp_path)
    message = refusal(made("llama", "FP8 by block"), tmp_path, tp=4)
    assert "cuts through a group of 128 quantized values. It allows 1 or 2." in message


def test_scales_of_a_kv_cache(tiny, tmp_path):
    source = quantize_for_engines(tiny("qwen2", **SIZES), tmp_path, "FP8 by tensor")
    scale = {"model.layers.0.self_attn.k_scale": torch.tensor(0.5)}
    write_checkpoint(source, source, read_tensors(source) | scale)
    assert "with model.layers.0.self_attn.k_scale" in refusal(source, tmp_path)
