"""FP8 and MXFP4 sources, against transformers' own dequantizers."""

import json
from itertools import product

import pytest
import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import shardprep
from support.models import (
    assert_same_tensors,
    logits_of,
    plain_model,
    rank_files,
    read_tensors,
    relative_error,
    same_bits,
    tokens_of,
    write_checkpoint,
)
from support.processes import cli
from support.ranks import ROUTES, outputs_of

FP8 = torch.float8_e4m3fn
UP = "model.layers.0.mlp.up_proj.weight"  # [384, 128]


def dequantized(weight, scales, dtype=torch.float32):
    return Fp8Dequantize(None)._dequantize_one(weight, scales, dtype)


def through_shards(source, tmp_path, dtype, tp=3):
    shards = shardprep.split(source, tp, tmp_path / f"shards-{dtype}", dtype=dtype)
    assert "quantization_config" not in json.loads((shards / "config.json").read_text())
    return shards, read_tensors(shardprep.merge(shards, tmp_path / f"merged-{dtype}"))


def assert_same_numbers(actual, expected):
    """torch and numpy give a NaN different payloads."""
    assert torch.equal(actual.isnan(), expected.isnan())
    assert same_bits(actual[~actual.isnan()], expected[~expected.isnan()])


def compressed(**weights):
    groups = {"group_0": {"weights": {"type": "float", "num_bits": 8, **weights}}}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": groups,
    }


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    ("kind", "suffix", "shape", "settings"),
    [
        (FP8, "_scale_inv", (12, 2), {"quant_method": "fp8", "weight_block_size": [32, 64]}),
        (FP8, "_scale_inv", (), {"quant_method": "fp8", "weight_block_size": None}),
        (torch.float8_e5m2, "_scale", (1,), {"quant_method": "fp8"}),
        (FP8, "_scale", (384, 1), {"quant_method": "fbgemm_fp8"}),
        (FP8, "_scale", (1,), compressed(strategy="tensor")),
        (FP8, "_scale", (384, 1), compressed(strategy="channel")),
        (FP8, "_scale", (3, 1), compressed(strategy="block", block_structure=[128, 128])),
    ],
)
def test_every_fp8_code_point(kind, suffix, shape, settings, dtype, tiny, tmp_path):
    torch.manual_seed(0)
    weight = (torch.randperm(384 * 128) % 256).to(torch.uint8).view(384, 128).view(kind)
    scales = torch.rand(shape).to(torch.bfloat16 if "format" in settings else torch.float32)
    extra = {UP: weight, UP + suffix: scales, UP.replace("weight", "input_scale"): torch.ones(1)}
    tensors = read_tensors(tiny("llama")) | extra
    source = write_checkpoint(
        tmp_path / "fp8", tiny("llama"), tensors, quantization_config=settings
    )
    _, merged = through_shards(source, tmp_path, dtype, tp=5)
    assert_same_numbers(merged[UP], dequantized(weight, scales, getattr(torch, dtype)))


def test_fp8_deepseek(tiny, ranks, tmp_path):
    """Blocks of 32 leave partial blocks at the edges, and tp=3 cuts inside them."""
    torch.manual_seed(0)
    tensors, exact = read_tensors(tiny("deepseek_v3")), {}
    for name in [name for name in tensors if "_proj" in name]:
        rows, columns = tensors[name].shape
        scales = (1 + torch.rand(-(-rows // 32), -(-columns // 32))) / 1000
        spread = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)[:rows, :columns]
        tensors[name] = (tensors[name] / spread).to(FP8)
        tensors[f"{name}_scale_inv"], exact[name] = scales, tensors[name].float() * spread
    for name in [name for name in tensors if ".layers.1." in name]:  # the prediction layer
        tensors[name.replace(".layers.1.", ".layers.2.")] = tensors[name]
    exact = read_tensors(tiny("deepseek_v3")) | exact
    exact |= {
        n.replace(".layers.1.", ".layers.2."): t for n, t in exact.items() if ".layers.1." in n
    }
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 32]}
    source = write_checkpoint(
        tmp_path / "fp8", tiny("deepseek_v3"), tensors, quantization_config=settings
    )
    assert_right(source, exact, tiny("deepseek_v3"), ranks, tmp_path)


def assert_right(source, exact, like, ranks, tmp_path):
    shards, merged = through_shards(source, tmp_path, "float32")
    assert_same_tensors(merged, exact)
    kept = shardprep.split(source, 3, tmp_path / "kept")
    assert shardprep.plan(kept)["weight_bytes"] < 0.6 * shardprep.plan(shards)["weight_bytes"]
    restored, original = (
        read_tensors(shardprep.merge(kept, tmp_path / "back")),
        read_tensors(source),
    )
    assert_same_tensors(restored, original)
    plain = plain_model(write_checkpoint(tmp_path / "exact", like, exact))
    for route, folder in product(ROUTES, (shards, kept)):
        for logits, tokens in ranks(3).run(outputs_of, route, folder):
            assert relative_error(logits, logits_of(plain)) < 1e-5 and tokens == tokens_of(plain)


def as_mxfp4(like, folder, make_scales):
    torch.manual_seed(0)
    tensors, exact = read_tensors(like), {}
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        scales = make_scales(experts, outputs, inputs // 32).to(torch.uint8)
        blocks = torch.randint(256, (*scales.shape, 16), dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        exact[name] = convert_moe_packed_tensors(blocks, scales)
    return write_checkpoint(
        folder, like, tensors, quantization_config={"quant_method": "mxfp4"}
    ), exact


def test_every_mxfp4_code_point(tiny, tmp_path):
    like = tiny("gpt_oss", intermediate_size=2560, hidden_size=448, num_hidden_layers=1)
    source, exact = as_mxfp4(like, tmp_path / "mx", lambda *shape: torch.randint(255, shape))
    _, merged = through_shards(source, tmp_path, "bfloat16")
    for name, expected in exact.items():
        assert_same_numbers(merged[name], expected)


def test_mxfp4_gpt_oss(tiny, ranks, tmp_path):
    like = tiny("gpt_oss", intermediate_size=160)  # tp=3 cuts inside groups of 32
    source, exact = as_mxfp4(like, tmp_path / "mx", lambda *shape: torch.randint(120, 123, shape))
    exact = read_tensors(like) | {name: tensor.float() for name, tensor in exact.items()}
    assert_right(source, exact, like, ranks, tmp_path)


def test_scales_from_the_hub_share_requests(hub, tiny, tmp_path):
    like = tiny("qwen3_moe", num_experts=100, moe_intermediate_size=32)
    tensors = {name: t.bfloat16() for name, t in read_tensors(like).items()}
    for name in [name for name in tensors if ".experts." in name]:
        tensors |= {name: tensors[name].to(FP8), f"{name}_scale_inv": torch.rand(1, 1)}
    source = write_checkpoint(
        tmp_path / "fp8", like, tensors, quantization_config={"quant_method": "fp8"}
    )
    hub.publish("org/fp8", source)
    options = ["--model", "org/fp8", "--tp", 2, "--dtype", "bfloat16"]
    cli("split", *options, cwd=tmp_path, env=hub.environment(tmp_path / "home"))
    assert len([request for request in hub.requests if request.on_cdn]) < 15
    local = shardprep.split(source, 2, tmp_path / "local", dtype="bfloat16")
    assert rank_files(tmp_path / "fp8-tp2") == rank_files(local)
