"""`--layout vllm` for quantized models: what `plan` says from a config alone, and the YAML file."""

import shutil

import pytest

import shardprep
from support.engine_kinds import ENGINE_KINDS, SIZES, quantize_for_engines
from support.quantized import quantize


def config_of(source):
    return shutil.copytree(
        source, source.parent / "config", ignore=lambda *_: ["model.safetensors"]
    )


def rows(source):
    """Less the scales for activations, which a config does not list."""
    report = shardprep.plan(source, 2, layout="vllm")
    kept = (row for row in report["tensors"] if "input_scale" not in row["name"])
    return report["allowed_tp"], {row["name"]: (row["count"], row["rank_sizes"]) for row in kept}


@pytest.mark.parametrize(
    ("name", "kind"), [*(("llama", kind) for kind in ENGINE_KINDS), ("mixtral", "FP8 by block")]
)
def test_a_config_plans_as_its_checkpoint(name, kind, tiny, tmp_path):
    source = quantize_for_engines(tiny(name, **SIZES), tmp_path, kind)
    assert rows(config_of(source)) == rows(source)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("modelopt fp8", "for ModelOpt FP8 by tensor."),
        ("fp8 block", "for FP8 by blocks of 64 x 64."),
        ("gptq act-order", "GPTQ with act-order"),
    ],
)
def test_a_config_is_refused_as_its_checkpoint(kind, words, tiny, tmp_path):
    source, _ = quantize(tiny("llama", **SIZES), tmp_path, kind)
    with pytest.raises(shardprep.ShardprepError, match=words) as planning:
        shardprep.plan(config_of(source), 2, layout="vllm")
    with pytest.raises(shardprep.ShardprepError) as splitting:
        shardprep.split(source, 2, tmp_path / "shards", layout="vllm")
    assert str(planning.value) == str(splitting.value)


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_only_float_experts_pin_their_kernel(dtype, tiny, tmp_path):
    """A rank's share is 64 wide. Triton's FP8 experts don't run before Ada."""
    source = quantize_for_engines(tiny("mixtral", **SIZES), tmp_path, "compressed FP8 by channel")
    shards = shardprep.split(source, 4, tmp_path / "shards", layout="vllm", dtype=dtype)
    assert ("moe-backend: triton" in (shards / "vllm.yaml").read_text()) == bool(dtype)
