"""`--layout kernel`. scripts/check_kernel_layout.py compares it with DeepSpeed's own files."""

import json
import sys

import pytest
import torch

import shardprep
from support.models import assert_same_tensors, read_tensors
from support.processes import ROOT, cli, run
from support.ranks import outputs_of

KERNEL = {"layout": "kernel", "dtype": "float16"}


@pytest.mark.slow
def test_equals_what_deepspeed_saves(tmp_path):
    result = run([sys.executable, ROOT / "scripts/check_kernel_layout.py", tmp_path, "opt", "gptj"])
    assert result.stdout.count("tensors equal") == 4


@pytest.mark.parametrize(("name", "by_head"), [("bloom", True), ("gpt_neox", False)])
def test_fused_qkv_across_several_blocks(name, by_head, tiny, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 1}
    source = tiny(name, **sizes)
    shards = shardprep.split(source, 2, tmp_path / "shards", **KERNEL)
    shardprep.verify(shards, source=source)
    original = {key.split(".", 4)[-1]: t.half() for key, t in read_tensors(source).items()}
    for rank in range(2):
        ours = {
            key.rpartition(".")[2]: t for key, t in read_tensors(shards / f"rank-0{rank}").items()
        }
        for kind in ("weight", "bias"):
            mine = original[f"query_key_value.{kind}"].view(8, 3, 128, -1).chunk(2)[rank]
            mine = (mine if by_head else mine.transpose(0, 1)).flatten(0, 2)
            assert torch.equal(ours[f"attn_qkv{kind[0]}"], mine.T.squeeze(0))
        assert torch.equal(ours["output_w"], original["dense_4h_to_h.weight"].chunk(2, 1)[rank].T)


def test_rotary_settings_are_spelled_for_transformers_4(tiny, tmp_path):
    source = tiny("gpt_neox", intermediate_size=512, rotary_pct=0.5)
    assert "rotary_pct" not in (source / "config.json").read_text()
    shards = shardprep.split(source, 2, tmp_path, **KERNEL)
    assert json.loads((shards / "config.json").read_text())["rotary_pct"] == 0.5


def test_pt_files(tiny, tiny_shards, ranks, tmp_path):
    options = ["--model", tiny("gptj"), "--tp", 2, "--output", tmp_path, "--dtype", "float16"]
    summary = cli("split", *options, "--layout", "kernel", "--format", "pt").stdout
    assert "transformers==4.43.4" in summary and "import shardprep" not in summary
    listed = json.loads((tmp_path / "ds_inference_config.json").read_text())["checkpoints"]["tp"]
    assert listed == ["rank-00/part-00000.pt", "rank-01/part-00000.pt"]
    expected = read_tensors(tiny_shards("gptj", 2, **KERNEL) / "rank-01")
    del expected["digest.00000"]
    assert_same_tensors(torch.load(tmp_path / listed[1], weights_only=True), expected)
    assert not list(tmp_path.rglob("*.safetensors"))
    shardprep.verify(tmp_path, source=tiny("gptj"))
    assert "kernel layout" in ranks(2).refusal(outputs_of, "load", tmp_path)
    with pytest.raises(shardprep.ShardprepError, match="kernel layout"):
        shardprep.merge(tmp_path, tmp_path.with_name("merged"))


@pytest.mark.parametrize(
    ("name", "changes", "options", "words"),
    [
        ("llama", {}, {}, "on llama they fail or give wrong logits"),
        ("opt350", {}, {}, "do_layer_norm_before=False"),
        ("opt", {"word_embed_proj_dim": 64}, {}, "word_embed_proj_dim"),
        ("opt", {}, {}, "four times as wide"),
        ("gpt_neox_serial", {}, {}, "use_parallel_residual=False"),
        ("gpt_neox", {"rotary_emb_base": 10**6}, {}, "1000000"),
        ("gptj", {"activation_function": "relu"}, {}, "activation_function"),
        ("bloom_six_heads", {}, {}, "divides the 6 attention heads"),
        ("gptj", {}, {"dtype": None}, "--dtype float16"),
        ("gptj", {}, {"quantize": "int8"}, "unquantized"),
    ],
)
def test_refused_where_the_kernels_are_wrong(name, changes, options, words, tiny, tmp_path):
    with pytest.raises(shardprep.ShardprepError, match=f"{words}.*leave out --layout kernel"):
        shardprep.split(tiny(name, **changes), 4, tmp_path / "out", **KERNEL | options)
    assert not (tmp_path / "out").exists()
