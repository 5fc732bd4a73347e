"""A quantized source stays as it is, from the split to the ranks' memory and back."""

import json
import shutil
from functools import cache

import pytest
import torch

import shardprep
from support import packers
from support.models import (
    assert_same_tensors,
    logits_of,
    plain_model,
    rank_files,
    read_tensors,
    relative_error,
    tokens_of,
    write_checkpoint,
)
from support.quantized import KINDS, LINEARS, quantize
from support.ranks import ROUTES, load_engine

# Heads of 12 put a rank's boundary inside a word of codes, as well as inside groups and blocks.
ODD = {"hidden_size": 96, "num_key_value_heads": 8, "head_dim": 12, "intermediate_size": 160}
MODELS = {
    "dense": ("llama", ODD | {"attention_bias": True, "mlp_bias": True}),
    "mixture": ("qwen3_moe_mixed", {"moe_intermediate_size": 192}),
}


@pytest.fixture(scope="module")
def quantized(tiny, tmp_path_factory):
    @cache
    def make(model, kind):
        name, sizes = MODELS[model]
        return quantize(tiny(name, **sizes), tmp_path_factory.mktemp(model), kind)

    return make


def outputs_and_bytes(route, shards, generate):
    model = load_engine(route, shards, dtype="float32").module
    held = {tensor.data_ptr(): tensor.nbytes for tensor in model.state_dict().values()}
    return logits_of(model), generate and tokens_of(model), sum(held.values())


def assert_runs_as(exact, shards, launch, routes=ROUTES, most=1.25):
    plain = plain_model(exact)
    expected, tokens = logits_of(plain), tokens_of(plain)
    for route in routes:
        results = launch.run(outputs_and_bytes, route, shards, route == routes[-1])
        for rank, (logits, generated, held) in enumerate(results):
            assert relative_error(logits, expected) < 1e-5 and generated in (False, tokens)
            assert held < most * sum(
                t.nbytes for t in read_tensors(shards / f"rank-0{rank}").values()
            )


def assert_kept(source, exact, tp, ranks, tmp_path, **options):
    shards = shardprep.split(source, tp, tmp_path / "shards")
    assert_runs_as(exact, shards, ranks(tp), **options)
    merged = shardprep.merge(shards, tmp_path / "merged")
    assert_same_tensors(read_tensors(merged), read_tensors(source))
    return shards


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("tp", [2, 3])
def test_runs_as_the_dequantized_model(tp, model, kind, quantized, ranks, tmp_path):
    source, exact = quantized(model, kind)
    assert_runs_as(exact, shardprep.split(source, tp, tmp_path), ranks(tp))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("model", MODELS)
def test_every_command_understands_it(model, kind, quantized, tmp_path):
    source, exact = quantized(model, kind)
    shards = shardprep.split(source, 3, tmp_path / "shards")
    shardprep.verify(shards, source=source)
    resharded = shardprep.split(shardprep.split(source, 2, tmp_path / "two"), 3, tmp_path / "again")
    assert rank_files(resharded) == rank_files(shards)

    merged = shardprep.merge(resharded, tmp_path / "merged")
    assert_same_tensors(read_tensors(merged), read_tensors(source))
    for path in source.glob("*.json"):
        assert json.loads((merged / path.name).read_text()) == json.loads(path.read_text())

    floats = shardprep.split(source, 2, tmp_path / "floats", dtype="float32")
    for number, given in enumerate([shards, floats]):
        decoded = shardprep.merge(given, tmp_path / str(number), dtype="float32")
        torch.testing.assert_close(read_tensors(decoded), read_tensors(exact), rtol=1e-6, atol=0)
        assert "quant" not in (decoded / "config.json").read_text()
        assert not (decoded / "hf_quant_config.json").exists()

    written = [read_tensors(shards / f"rank-0{rank}").items() for rank in range(3)]
    checks = ("shard.hashes.", "shard.digest.")
    size = sum(t.nbytes for own in written for name, t in own if not name.startswith(checks))
    assert shardprep.plan(source, 3)["options"][0]["disk_bytes"] == size
    declared = shutil.copytree(source, tmp_path / "config", ignore=lambda *_: ["model.safetensors"])
    whole = shardprep.plan(source)["weight_bytes"]
    assert shardprep.plan(declared)["weight_bytes"] == pytest.approx(whole, rel=0.07)


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_dequantizing_is_announced(dtype, quantized, tmp_path, capsys):
    shardprep.split(quantized("dense", "modelopt nvfp4")[0], 2, tmp_path, dtype=dtype)
    assert ("NVFP4 weights are dequantized" in capsys.readouterr().err) == bool(dtype)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("phi3", "fp8 block"),
        ("phi3", "gptq act-order"),
        ("mixtral", "awq"),
        ("deepseek_v3", "fp8 block"),
        ("qwen3_5_moe", "modelopt nvfp4"),
        ("gemma3", "fp8 block"),  # its vision tower too
    ],
)
def test_other_shapes_of_model(name, kind, tiny, ranks, tmp_path):
    like = tiny(name, **({"shared_expert_intermediate_size": 96} if "3_5" in name else {}))
    pattern = (
        r"language_model.*(mlp\.experts|self_attn).*_proj.weight" if "3_5" in name else LINEARS
    )
    source, exact = quantize(like, tmp_path, kind, pattern)
    shards = shardprep.split(source, 3, tmp_path / "shards")
    assert_runs_as(exact, shards, ranks(3))


def test_gpt2s_transposed_linears(tiny, ranks, tmp_path):
    def turned(weight):
        members, values = packers.gptq(weight.T, act_order=True)
        return members, values.T

    pattern = r"\.c_\w+\.weight"
    pair = quantize(tiny("gpt2"), tmp_path, "gptq8 v2 act-order", pattern, packer=lambda _: turned)
    config = json.loads((pair[0] / "config.json").read_text())
    config["quantization_config"] = {"bits": 4, "group_size": 64}  # nor does it say desc_act
    (pair[0] / "config.json").write_text(json.dumps(config))
    assert_kept(*pair, 3, ranks, tmp_path)


def test_mixed_kinds_with_modules_left_out(tiny, ranks, tmp_path):
    """A quantized head, router and embedding too, and one layer whose experts differ."""

    def packer(name):
        is_odd_one = ".0.mlp.experts.2.up" in name
        return KINDS["modelopt fp8" if "attn" in name or is_odd_one else "modelopt nvfp4"][0]

    pattern = r"([qv]_proj|\.0\..*down_proj|(gate|up)_proj|mlp\.gate|lm_head|tokens)\.weight"
    pair = quantize(tiny("qwen3_moe"), tmp_path, "modelopt nvfp4", pattern, packer=packer)
    assert_kept(*pair, 3, ranks, tmp_path, most=2.5)


def test_stacked_experts(tiny, ranks, tmp_path):
    like = tiny("mixtral", intermediate_size=192)
    stored, exact = {}, plain_model(like).state_dict()
    for name, stack in exact.items():
        stored[name] = stack
        if stack.ndim == 3:
            members, values = zip(*map(KINDS["fp8 block"][0], stack), strict=True)
            stack.copy_(torch.stack(values))
            for suffix in members[0]:
                stored[name + suffix.removeprefix(".weight")] = torch.stack(
                    [m[suffix] for m in members]
                )
    source = write_checkpoint(
        tmp_path / "source", like, stored, quantization_config=KINDS["fp8 block"][1]
    )
    shards = shardprep.split(source, 3, tmp_path / "shards")
    assert_runs_as(write_checkpoint(tmp_path / "exact", like, exact), shards, ranks(3))
    merged = plain_model(shardprep.merge(shards, tmp_path / "merged", dtype="float32"))
    assert_same_tensors(merged.state_dict(), exact)


def test_llama4s_experts_stored_one_by_one(tiny, ranks, tmp_path):
    """As Meta ships them, with one layer's left in floating point."""
    like = tiny("llama4_text", interleave_moe_layer_step=1, moe_layers=None)
    tensors = read_tensors(like)
    stacks = [name for name in tensors if name.endswith(("gate_up_proj", "experts.down_proj"))]

    def names_of(stack):
        module, _, kind = stack.rpartition(".")
        halves = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        return [f"{module}.{expert}.{half}.weight" for expert in range(4) for half in halves]

    shapes = {stack: tensors[stack].mT.shape for stack in stacks}
    for stack in stacks:
        matrices = tensors.pop(stack).mT.flatten(0, 1).chunk(len(names_of(stack)))
        tensors |= dict(zip(names_of(stack), matrices, strict=True))
    source, exact = quantize(like, tmp_path, "ct fp8 channel", r"\.1\.feed.*_proj", tensors)
    values = read_tensors(exact)
    for stack in stacks:
        values[stack] = torch.cat([*map(values.pop, names_of(stack))]).view(shapes[stack]).mT
    shards = assert_kept(source, write_checkpoint(exact, like, values), 3, ranks, tmp_path)
    expected = rank_files(shardprep.split(exact, 2, tmp_path / "expected"))
    assert rank_files(shardprep.split(shards, 2, tmp_path / "floats", dtype="float32")) == expected


@pytest.mark.parametrize("kind", ["awq", "gptq act-order", "ct w4a16 asymmetric", "fp8 block"])
def test_weights_of_several_blocks(kind, disk, tiny, tmp_path):
    like = tiny("llama", hidden_size=544, intermediate_size=4000, num_hidden_layers=1)
    source, exact = quantize(like, tmp_path, kind, r"(up|down)_proj")
    disk.interrupt(shardprep.split, source, 3, tmp_path / "floats", room=15e6, dtype="float32")
    floats = shardprep.split(source, 3, tmp_path / "floats", dtype="float32")
    decoded = read_tensors(shardprep.merge(floats, tmp_path / "decoded"))
    torch.testing.assert_close(decoded, read_tensors(exact), rtol=0, atol=0)
    merged = shardprep.merge(shardprep.split(source, 3, tmp_path / "kept"), tmp_path / "merged")
    assert_same_tensors(read_tensors(merged), read_tensors(source))
