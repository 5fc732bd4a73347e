"""The tensors say whether a checkpoint is quantized, and its config says how."""

import pytest
import torch

import shardprep
from support.models import assert_same_tensors, rank_files, read_tensors, write_checkpoint

FP8 = torch.float8_e4m3fn
UP = "model.layers.0.mlp.up_proj.weight"  # [384, 128]
MODELOPT = {"quant_algo": "FP8", "producer": {"name": "modelopt"}}


def merged(source, folder):
    shards = shardprep.split(source, 2, folder / "shards", dtype="float32")
    return read_tensors(shardprep.merge(shards, folder / "merged"))


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "gptq"},
        {"quant_method": "awq"},
        {"quant_method": "fp8"},
        {"load_in_4bit": True},
        {"quant_method": "compressed-tensors", "format": "pack-quantized"},
        {"quant_method": "novel"},
        "none",
    ],
)
def test_floats_with_a_leftover_config(settings, tiny, tiny_shards, tmp_path, capsys):
    tensors = read_tensors(tiny("llama")) | {"model.layers.0.self_attn.k_scale": torch.ones(1)}
    source = write_checkpoint(tmp_path, tiny("llama"), tensors, quantization_config=settings)
    shards = shardprep.split(source, 2, tmp_path / "shards")
    assert "quantization_config is left out" in capsys.readouterr().err
    assert "quantization_config" not in (shards / "config.json").read_text()
    assert rank_files(shards) == rank_files(tiny_shards("llama", 2))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "hqq"}, "hqq"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "marlin-24"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
    ],
)
@pytest.mark.parametrize("with_weights", [True, False])
def test_methods_that_are_refused(settings, words, with_weights, tiny, tmp_path):
    tensors = read_tensors(tiny("llama")) | {UP: torch.ones(384, 64, dtype=torch.uint8)}
    tensors = tensors if with_weights else None
    write_checkpoint(tmp_path, tiny("llama"), tensors, quantization_config=settings)
    with pytest.raises(shardprep.ShardprepError, match=f"quantized with {words}"):
        shardprep.plan(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "compressed-tensors", "transform_config": {"config_groups": {"u": {}}}},
        {"quant_method": "bitnet", "quantization_mode": "online"},
    ],
)
def test_floats_that_are_changed_as_the_model_runs(settings, tiny, tmp_path):
    like = tiny("llama")
    write_checkpoint(tmp_path, like, read_tensors(like), quantization_config=settings)
    with pytest.raises(shardprep.ShardprepError, match="as it runs"):
        shardprep.plan(tmp_path)


@pytest.mark.parametrize(
    "settings", [{"quant_method": "fp8"}, MODELOPT, MODELOPT | {"quant_method": "modelopt"}]
)
def test_fp8_with_scales_for_other_engines(settings, tiny, tmp_path):
    tensors = read_tensors(tiny("llama"))
    codes, scale = (tensors[UP] * 100).to(FP8), torch.tensor(0.01)
    names = ("kv_scale", "q_scale", "prob_scale", "k_proj.k_scale", "k_proj.output_scale")
    extra = {f"model.layers.0.self_attn.{name}": torch.tensor(1.0) for name in names}
    extra |= {UP: codes, f"{UP}_scale": scale}
    write_checkpoint(tmp_path, tiny("llama"), tensors | extra, quantization_config=settings)
    assert_same_tensors(merged(tmp_path, tmp_path), tensors | {UP: codes.float() * scale})


def test_mxfp8(tiny, tmp_path):
    torch.manual_seed(0)
    tensors, exponents = read_tensors(tiny("llama")), torch.randint(115, 125, (384, 4))
    codes = (tensors[UP] * 100).to(FP8)
    extra = {UP: codes, f"{UP}_scale_inv": exponents.to(torch.uint8)}
    settings = {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
    write_checkpoint(tmp_path, tiny("llama"), tensors | extra, quantization_config=settings)
    exact = codes.float() * 2.0 ** (exponents.repeat_interleave(32, 1) - 127)
    assert_same_tensors(merged(tmp_path, tmp_path), tensors | {UP: exact})


@pytest.mark.parametrize(
    ("name", "changes", "in_fp8"),
    [
        ("llama4", {}, ()),
        ("llama4", {}, ("gate_proj",)),
        ("llama4_text", {"intermediate_size": 5000}, ("gate_proj", "up_proj", "down_proj")),
    ],
)
def test_llama4_experts_stored_one_by_one(name, changes, in_fp8, tiny, tmp_path):
    """The widest spans several blocks."""
    like = tiny(name, **changes)
    stacked, apart = read_tensors(like), read_tensors(like)
    for key in [key for key in stacked if ".experts." in key]:
        module, _, stack = key.rpartition(".")
        kinds = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
        del apart[key]
        for expert, matrices in enumerate(stacked[key]):
            for kind, matrix in zip(kinds, matrices.T.chunk(len(kinds)), strict=True):
                weight = f"{module}.{expert}.{kind}.weight"
                apart[weight] = matrix.bfloat16()
                if kind in in_fp8:
                    scales = matrix.abs().amax(1, keepdim=True) / 400
                    apart |= {weight: (matrix / scales).to(FP8), f"{weight}_scale": scales}
                matrix.copy_(apart[weight].float() * apart.get(f"{weight}_scale", 1))
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    write_checkpoint(tmp_path / "apart", like, apart, quantization_config=settings)
    write_checkpoint(tmp_path / "stacked", like, stacked)
    first, second = (
        rank_files(shardprep.split(tmp_path / form, 3, tmp_path / f"{form}-3", dtype="bfloat16"))
        for form in ("apart", "stacked")
    )
    assert first == second
