"""What `--layout vllm` and `sglang` write, and that it comes back.

tests/check_engines.py compares the files with what the engines build.
"""

import json

import peft
import pytest
import torch

import shardprep
from support.disk import flip
from support.engine_kinds import ENGINE_KINDS, SIZES, quantize_for_engines
from support.models import (
    assert_same_tensors,
    folder_bytes,
    plain_model,
    rank_files,
    read_tensors,
    same_bits,
    write_checkpoint,
)

WIDE = {"hidden_size": 1024, "intermediate_size": 2200, "vocab_size": 2100, "num_hidden_layers": 1}
LAYER = "model.layers.0"


def of_rank(folder, rank):
    return read_tensors(folder, f"model-tp*-rank-{rank}-part-*")


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def test_tensors_of_several_blocks_are_joined_stacked_and_padded(tiny, tmp_path):
    source = tiny(
        "mixtral", dtype=torch.bfloat16, num_key_value_heads=2, num_local_experts=2, **WIDE
    )
    folder, whole = shardprep.split(source, 4, tmp_path, layout="vllm"), read_tensors(source)
    head = torch.nn.functional.pad(whole["lm_head.weight"], (0, 0, 0, 12))
    experts = f"{LAYER}.block_sparse_moe.experts"
    for rank in range(4):
        ours = of_rank(folder, rank)
        query, key, value = (whole[f"{LAYER}.self_attn.{n}_proj.weight"] for n in "qkv")
        qkv = query.chunk(4)[rank], key.chunk(2)[rank // 2], value.chunk(2)[rank // 2]
        assert same_bits(ours[f"{LAYER}.self_attn.qkv_proj.weight"], torch.cat(qkv))
        up = [whole[f"{experts}.{e}.{w}.weight"].chunk(4)[rank] for e in "01" for w in ("w1", "w3")]
        down = [whole[f"{experts}.{e}.w2.weight"].chunk(4, 1)[rank] for e in "01"]
        stacks = f"{experts}.routed_experts"
        assert same_bits(ours[f"{stacks}.w13_weight"], torch.cat(up).view(2, -1, 1024))
        assert same_bits(ours[f"{stacks}.w2_weight"], torch.stack(down))
        assert same_bits(ours["lm_head.weight"], head.chunk(4)[rank])
        assert ours[f"{LAYER}.self_attn.attn._k_scale"] == 1


def test_packed_codes_of_several_blocks_are_woven_and_come_back(tiny, tmp_path):
    like = tiny(
        "llama", dtype=torch.float16, **WIDE | {"intermediate_size": 8448, "vocab_size": 509}
    )
    source = quantize_for_engines(like, tmp_path, "GPTQ")
    folder = shardprep.split(source, 2, tmp_path / "shards", layout="vllm")
    whole = read_tensors(source)
    for rank in range(2):
        for member in ("qweight", "qzeros", "scales"):
            halves = [whole[f"{LAYER}.mlp.{n}_proj.{member}"] for n in ("gate", "up")]
            expected = torch.cat([half.chunk(2, 1)[rank] for half in halves], 1)
            assert same_bits(of_rank(folder, rank)[f"{LAYER}.mlp.gate_up_proj.{member}"], expected)
    assert_same_tensors(read_tensors(shardprep.merge(folder, tmp_path / "merged")), whole)


@pytest.mark.parametrize("layout", ["vllm", "sglang"])
@pytest.mark.parametrize("name", ["llama_tied", "gemma2", "phi3", "gpt_oss", "deepseek_v3"])
def test_merging_and_resharding(name, layout, tiny, tiny_shards, tmp_path):
    options = {"layout": layout, "max_part_size": "100kB"}
    folder = tiny_shards(name, 4, **options)
    shardprep.verify(folder, source=tiny(name))
    merged = shardprep.merge(folder, tmp_path / "merged")
    assert_same_tensors(read_tensors(merged), read_tensors(tiny(name)))
    assert config_of(merged).items() >= config_of(tiny(name)).items()
    default = shardprep.split(folder, 2, tmp_path / "default")
    assert rank_files(default) == rank_files(tiny_shards(name, 2))
    back = shardprep.split(default, 4, tmp_path / "back", **options)
    assert folder_bytes(back, "model-*") == folder_bytes(folder, "model-*")


@pytest.mark.parametrize("kind", ENGINE_KINDS)
def test_quantized_sources_come_back(kind, tiny, tmp_path):
    source = quantize_for_engines(tiny("qwen2", **SIZES), tmp_path, kind)
    folder = shardprep.split(source, 2, tmp_path / "shards", layout="vllm")
    assert config_of(folder)["quantization_config"].items() >= ENGINE_KINDS[kind][1].items()
    shardprep.verify(folder, source=source)
    merged = shardprep.merge(folder, tmp_path / "merged")
    assert_same_tensors(read_tensors(merged), read_tensors(source))
    direct = shardprep.split(source, 3, tmp_path / "direct")
    assert rank_files(shardprep.split(folder, 3, tmp_path / "default")) == rank_files(direct)


def test_a_group_index_is_checked_though_it_is_not_stored(tiny, tmp_path):
    source = quantize_for_engines(tiny("qwen2", **SIZES), tmp_path, "GPTQ")
    tensors, name = read_tensors(source), "model.layers.1.self_attn.v_proj.g_idx"
    write_checkpoint(source, source, tensors | {name: tensors[name].flip(0)})
    with pytest.raises(shardprep.ShardprepError, match=f"{name} is out of order"):
        shardprep.split(source, 2, tmp_path / "shards", layout="vllm")


def test_woven_codes_that_are_damaged_are_not_merged(tiny, tmp_path):
    source = quantize_for_engines(tiny("qwen2", **SIZES), tmp_path, "AWQ")
    folder = shardprep.split(source, 2, tmp_path / "shards", layout="vllm")
    path = folder / "model-tp2-rank-1-part-0.safetensors"
    codes = of_rank(folder, 1)[f"{LAYER}.self_attn.qkv_proj.qweight"].numpy().tobytes()
    flip(path, path.read_bytes().index(codes))
    with pytest.raises(shardprep.ShardprepError, match="fail their checksum"):
        shardprep.merge(folder, tmp_path / "merged")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_unties_the_head_and_a_cast(tiny, tmp_path):
    source, lora = tiny("llama_tied"), tmp_path / "lora"
    settings = {"target_modules": ["k_proj"], "modules_to_save": ["lm_head"]}
    model = peft.get_peft_model(plain_model(source), peft.LoraConfig(**settings))
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        parameter.data = parameter.data + 0.05 * torch.randn_like(parameter)
    model.save_pretrained(lora)
    options = {"adapter": lora, "dtype": "bfloat16"}
    folder = shardprep.split(source, 2, tmp_path / "sglang", layout="sglang", **options)
    shardprep.verify(folder, source=source, adapter=lora)
    assert not config_of(folder)["tie_word_embeddings"]
    trained, ours = model.merge_and_unload().state_dict(), of_rank(folder, 0)
    assert same_bits(ours["lm_head.weight"], trained["lm_head.weight"][:256].bfloat16())
    keys = trained[f"{LAYER}.self_attn.k_proj.weight"][:32].bfloat16()
    torch.testing.assert_close(ours[f"{LAYER}.self_attn.qkv_proj.weight"][64:96], keys)
