"""Each key of a quantization config is understood or refused, and the tensors must bear it out."""

import copy
import json
from functools import cache, partial

import pytest
import torch

import shardprep
from support import packers
from support.models import read_tensors, write_checkpoint
from support.quantized import KINDS, quantize

UP = "model.layers.1.mlp.up_proj"  # [384, 128]
WEIGHTS = "config_groups.group_0.weights"
ONE_GROUP = {"config_groups": {"group_0": {"weights": {"num_bits": 4, "group_size": 32}}}}


@pytest.fixture(scope="module")
def clean(tiny, tmp_path_factory):
    return cache(lambda kind: quantize(tiny("llama"), tmp_path_factory.mktemp("clean"), kind))


@pytest.fixture
def edited(clean, tmp_path):
    """`settings` are by their dotted paths, and `tensors` are changes to UP's members."""

    def make(kind, settings=(), files=(), **tensors):
        source, values = clean(kind)[0], copy.deepcopy(KINDS[kind][1])
        for path, value in dict(settings).items():
            *outer, key = path.split(".")
            holder = values
            for step in outer:
                holder = holder[step]
            holder[key] = value
        stored = read_tensors(source)
        for member, change in tensors.items():
            stored[f"{UP}.{member}"] = change(stored.get(f"{UP}.{member}")).contiguous()
        folder = write_checkpoint(tmp_path / "source", source, stored, quantization_config=values)
        for name, content in dict(files).items():
            (folder / name).write_text(json.dumps(content))
        return folder

    return make


def refusal(source, **options):
    with pytest.raises(shardprep.ShardprepError) as error:
        shardprep.split(source, 2, source.parent / "refused", force=True, **options)
    assert not (source.parent / "refused" / "shardprep.json").exists()
    return str(error.value)


def assert_decodes_to(source, exact):
    shards = shardprep.split(source, 2, source.parent / "shards")
    merged = shardprep.merge(shards, source.parent / "merged", dtype="float32")
    torch.testing.assert_close(read_tensors(merged), read_tensors(exact), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("kind", "path", "value"),
    [
        ("gptq", "rotation", "hadamard"),
        ("gptq", "adapter", {"name": "lora", "rank": 8}),
        ("gptq", "pack_dtype", "int16"),
        ("gptq", "dynamic", {"+:.*up_proj": {"twist": 1}}),
        ("gptq", "group_size", "64"),
        ("awq", "twist", True),
        ("fp8 block", "weight_scale_semantics", "logarithm"),
        ("fp8 block", "scale_fmt", "e5m3"),
        ("modelopt fp8", "pre_quant_scale", True),
        ("modelopt fp8", "quantized_layers", {UP: {"quant_algo": "FP8", "twist": 1}}),
        ("ct w4a16", f"{WEIGHTS}.twist", 1),
        ("ct w4a16", f"{WEIGHTS}.type", "codebook"),
        ("ct w4a16", "config_groups.group_0.lora_rank", 32),
        ("ct w4a16", "sparsity_config", {"format": "sparse-bitmask"}),
        ("ct w4a16", "moe_sparsity_config", {"method": "prune"}),
    ],
)
def test_a_key_that_is_not_understood(kind, path, value, edited):
    source = edited(kind, {path: value})
    message = refusal(source)
    assert path in message and ("twist" in message) == ("twist" in f"{path}{value}")
    (source / "model.safetensors").unlink()
    with pytest.raises(shardprep.ShardprepError) as error:
        shardprep.plan(source)
    assert str(error.value) == message


@pytest.mark.parametrize(
    ("kind", "name", "content", "words"),
    [
        ("gptq", "quantize_config.json", {"rotation": "random"}, "sets rotation"),
        ("gptq", "quantize_config.json", {"format": "gptq_v2"}, "sets format to gptq_v2"),
        ("gptq", "hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}, "is for FP8"),
        ("awq", "quant_config.json", {"q_group_size": 64}, "sets q_group_size to 64"),
        ("modelopt fp8", "hf_quant_config.json", {"quantization": {"twist": 1}}, "has twist"),
    ],
)
def test_the_files_beside_config_json_count_too(kind, name, content, words, edited):
    assert f"{name} {words}" in refusal(edited(kind, files={name: content}))


def test_what_the_libraries_write_is_accepted(clean, edited):
    from compressed_tensors.quantization import QuantizationConfig
    from transformers import AwqConfig, FbgemmFp8Config, FineGrainedFP8Config, GPTQConfig

    gptqmodel = {"method": "gptq", "lm_head": False, "pack_dtype": "int32", "rotation": None}
    gptqmodel |= {"meta": {"anything": 1}, "dynamic": {"-:.*mtp": {}, ".*": {"mse": 2.0}}}
    written = {
        "gptq": GPTQConfig(4, group_size=64, sym=False, dataset="c4").to_dict() | gptqmodel,
        "awq": AwqConfig(group_size=32, modules_to_not_convert=["gate"]).to_dict(),
        "fbgemm": FbgemmFp8Config().to_dict(),
        "fp8 block": FineGrainedFP8Config(weight_block_size=(64, 64)).to_dict(),
        "ct nvfp4": QuantizationConfig(
            config_groups={"NVFP4": ["Linear"]}, format="nvfp4-pack-quantized"
        ).model_dump(mode="json")
        | {"version": "0.21.0", "sparsity_config": {}, "transform_config": {}},
    }
    for kind, settings in written.items():
        planned = shardprep.plan(edited(kind, settings))
        assert planned["weight_bytes"] == shardprep.plan(clean(kind)[0])["weight_bytes"]


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        ("gptq", {"group_size": 32}, "group size of 32"),
        ("gptq", {"group_size": -1}, "by channel"),
        ("gptq", {"bits": 8}, "8-bit GPTQ"),
        ("gptq", {"dynamic": {r".*\.up_proj": {"bits": 8}}}, "up_proj.qweight has shape"),
        ("gptq", {"dynamic": {r"-:.*\.up_proj": {}}}, "dynamic in the quantization config"),
        ("gptq", {"modules_in_block_to_quantize": [["mlp.up_proj"]]}, "leaves it out"),
        ("gptq", {"sym": True}, "qzeros holds zero points off the middle"),
        ("gptq act-order", {"desc_act": False}, "g_idx is out of order"),
        ("awq", {"group_size": 64}, "group size of 64"),
        ("awq", {"zero_point": False}, "qzeros holds zero points off the middle"),
        ("awq", {"modules_to_not_convert": ["up_proj"]}, "up_proj.qweight is quantized"),
        ("fp8 block", {"weight_block_size": None}, "FP8 by tensor or FP8 by channel"),
        ("fp8 block", {"fmt": "e5m2"}, "stored as F8_E4M3"),
        ("fp8 block", {"format": "float8_e4m3fnuz"}, "format is float8_e4m3fnuz"),
        ("fp8 block", {"bits": 4}, "bits are 4"),
        ("modelopt nvfp4", {"group_size": None} | ONE_GROUP, "group size of 32"),
        ("fp8 tensor", {"weight_block_size": [64, 64]}, "block size of 64 x 64"),
        ("modelopt fp8", {"quant_algo": "NVFP4"}, "holds FP8 codes"),
        ("modelopt fp8", {"exclude_modules": ["model.layers.1.mlp*"]}, "exclude_modules in"),
        ("modelopt fp8", {"quantized_layers": {UP: {"quant_algo": "NVFP4"}}}, f"{UP}.weight holds"),
        ("modelopt nvfp4", {"group_size": 32}, "group size of 32"),
        ("ct fp8 channel", {f"{WEIGHTS}.strategy": "tensor"}, "FP8 by tensor"),
        ("ct fp8 channel", {f"{WEIGHTS}.type": "int"}, "holds FP8 codes"),
        ("ct fp8 channel", {f"{WEIGHTS}.symmetric": False}, "asymmetric floats"),
        ("ct w4a16", {f"{WEIGHTS}.num_bits": 8}, "packed int8"),
        ("ct w4a16", {f"{WEIGHTS}.strategy": "channel"}, "strategy channel beside group_size 32"),
        ("ct w4a16", {f"{WEIGHTS}.actorder": "group"}, "weight_g_idx is missing"),
        ("ct w4a16", {"ignore": [r"re:.*1\.mlp\.up"]}, f"{UP}.weight_packed is quantized"),
        ("ct w4a16 asymmetric", {f"{WEIGHTS}.symmetric": True}, "off the middle"),
        ("ct w8a8 asymmetric", {f"{WEIGHTS}.symmetric": True}, "off the middle"),
    ],
)
def test_settings_that_the_tensors_contradict(kind, settings, words, edited):
    assert words in refusal(edited(kind, settings))


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("modelopt nvfp4", lambda scales: scales.T),
        ("modelopt nvfp4", lambda scales: scales[:192]),
        ("ct mxfp4", lambda scales: scales[:, :2]),
        ("mxfp8", lambda scales: scales[:, :1]),
        ("ct w4a16", lambda scales: scales[:, :2]),
        ("ct w4a16", lambda scales: scales[:1, :1]),
        ("ct w8a8", lambda scales: scales[:192]),
        ("ct fp8 block", lambda scales: scales[:1, :1]),
        ("fbgemm", lambda scales: scales.view(-1, 2)),
    ],
)
def test_no_size_is_inferred_from_the_scales(kind, change, edited):
    assert f"{UP}.weight_scale has shape" in refusal(edited(kind, weight_scale=change))


def test_a_module_takes_its_own_group_size(tiny, tmp_path):
    """Groups of 64 and of 96 both give 128 inputs two scales."""

    def packer(name):
        return partial(packers.gptq, size=96 if "up_proj" in name else 64, sym=True)

    source, exact = quantize(tiny("llama"), tmp_path, "gptq", packer=packer)
    own = {"sym": True, "dynamic": {r"+:.*\.up_proj": {"group_size": 96}}}
    write_checkpoint(source, source, None, quantization_config=KINDS["gptq"][1] | own)
    assert_decodes_to(source, exact)


def test_a_group_that_names_a_module_comes_before_its_class(tiny, tmp_path):
    def packer(name):
        return KINDS["ct w8a16" if "mlp" in name else "ct w4a16"][0]

    source, exact = quantize(tiny("llama"), tmp_path, "ct w4a16", packer=packer)
    settings = copy.deepcopy(KINDS["ct w4a16"][1]) | {"ignore": ["model.layers.0"]}  # no linear
    wide = KINDS["ct w8a16"][1]["config_groups"]["group_0"]
    settings["config_groups"]["wide"] = wide | {"targets": ["re:.*mlp"]}
    write_checkpoint(source, source, None, quantization_config=settings)
    assert_decodes_to(source, exact)
    settings["config_groups"]["wide"]["targets"].append("re:.*o_proj")
    write_checkpoint(source, source, None, quantization_config=settings)
    assert "o_proj.weight_packed has shape" in refusal(source)


def with_last(value):
    def change(scales):
        scales = scales.clone()
        scales.view(-1)[-1:] = torch.tensor([value]).to(scales.dtype)
        return scales

    return change


@pytest.mark.parametrize(
    ("kind", "member", "value"),
    [
        ("fp8 block", "weight_scale_inv", torch.nan),
        ("fp8 tensor", "weight_scale", torch.inf),
        ("gptq", "scales", torch.nan),
        ("awq", "scales", -torch.inf),
        ("mxfp8", "weight_scale", 255),
        ("ct mxfp4", "weight_scale", 255),
        ("modelopt nvfp4", "weight_scale", torch.nan),
        ("modelopt nvfp4", "weight_scale_2", torch.nan),
        ("ct nvfp4", "weight_global_scale", 0.0),
    ],
)
def test_a_scale_that_is_no_number(kind, member, value, edited):
    source = edited(kind, **{member: with_last(value)})
    for options in ({}, {"dtype": "bfloat16"}, {"quantize": "int8"}):
        assert f"{UP}.{member} holds" in refusal(source, **options)


def test_a_scale_for_activations_matters_only_if_it_is_kept(edited, tmp_path):
    source = edited("fp8 tensor", input_scale=with_last(torch.nan))
    assert f"{UP}.input_scale holds a NaN" in refusal(source)
    shardprep.split(source, 2, tmp_path / "floats", dtype="bfloat16")


def test_a_prediction_layer_may_be_of_another_kind(tiny, tmp_path):
    """As in NVIDIA's DeepSeek checkpoints, where it is still the original's FP8."""
    like = tiny("deepseek_v3")
    source, _ = quantize(like, tmp_path, "modelopt nvfp4", r"\.o_proj\.weight")
    name = "model.layers.{}.self_attn.o_proj"
    weight = read_tensors(like)[f"{name.format(1)}.weight"]
    members, _ = packers.fp8(weight, (128, 128), ".weight_scale_inv")
    stored = read_tensors(source) | {name.format(2) + s: tensor for s, tensor in members.items()}
    write_checkpoint(source, source, stored)
    merged = shardprep.merge(shardprep.split(source, 2, tmp_path / "shards"), tmp_path / "merged")
    assert read_tensors(merged).keys() == stored.keys()
    members[".weight_scale_inv"].fill_(torch.nan)
    write_checkpoint(source, source, stored)
    assert f"{name.format(2)}.weight_scale_inv holds a NaN" in refusal(source)
