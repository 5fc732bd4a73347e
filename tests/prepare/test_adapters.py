"""`--adapter`, against peft's merge_and_unload."""

import json

import peft
import pytest
import torch

import shardprep
from support.models import logits_of, plain_model, rank_files, read_tensors, relative_error
from support.processes import cli
from support.ranks import outputs_of


def train(base, folder, safe=True, **options):
    """Saves an adapter with random weights, and returns peft's merged model."""
    torch.manual_seed(0)
    model = peft.get_peft_model(plain_model(base), peft.LoraConfig(r=4, lora_alpha=12, **options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data + 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, safe_serialization=safe)
    return peft.PeftModel.from_pretrained(plain_model(base), folder).merge_and_unload()


PATTERNS = {"rank_pattern": {"v_proj": 2, r"1\.mlp\.up_proj": 6}, "alpha_pattern": {"q_proj": 3}}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"target_modules": "all-linear"}),
        ("llama", {"target_modules": "all-linear", "use_rslora": True, **PATTERNS}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head", "o_proj"], "safe": False}),
        ("llama", {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]}),
        ("llama_tied", {"modules_to_save": ["lm_head"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True}),
        ("gpt2", {"target_modules": ["c_proj"], "modules_to_save": ["ln_f"]}),
        ("gpt2", {"target_modules": ["wpe"]}),  # a square table
        ("t5", {"target_modules": ["relative_attention_bias", "wi"]}),
    ],
)
def test_matches_peft(name, options, tiny, ranks, tmp_path):
    expected = logits_of(train(tiny(name), tmp_path / "lora", **options))
    assert relative_error(logits_of(plain_model(tiny(name))), expected) > 0.05
    shards = shardprep.split(tiny(name), 3, tmp_path / "shards", adapter=tmp_path / "lora")
    for logits, _ in ranks(3).run(outputs_of, "checkpoint", shards):
        assert relative_error(logits, expected) < 1e-5
    shardprep.verify(shards, source=tiny(name), adapter=tmp_path / "lora")
    with pytest.raises(shardprep.ShardprepError, match="Add --adapter"):
        shardprep.verify(shards, source=tiny(name))


def test_an_adapter_from_the_hub_keeps_the_bases_dtype(hub, tiny, tmp_path):
    base = tiny("llama", dtype=torch.bfloat16)
    train(base, tmp_path / "lora")
    hub.publish("org/lora", tmp_path / "lora")
    options = ["--model", base, "--tp", 2, "--adapter", "org/lora", "--output", tmp_path / "shards"]
    cli("split", *options, env=hub.environment(tmp_path / "home"))
    local = shardprep.split(base, 2, tmp_path / "local", adapter=tmp_path / "lora")
    assert rank_files(tmp_path / "shards") == rank_files(local)
    assert {t.dtype for t in read_tensors(local / "rank-00").values()} == {
        torch.bfloat16,
        torch.uint8,
    }


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "IA3"}, "of type IA3"),
        ({"use_dora": True}, "use_dora"),
        ({"bias": "some"}, "bias='some'"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"an_option_from_the_future": 1}, "an_option_from_the_future"),
        ({"r": 8}, "rank-8"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
    ],
)
def test_refused_by_name(changes, words, tiny, tmp_path):
    train(tiny("llama"), tmp_path / "lora")
    path = tmp_path / "lora/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(shardprep.ShardprepError, match=words):
        shardprep.split(tiny("llama"), 2, tmp_path / "shards", adapter=tmp_path / "lora")
    assert not (tmp_path / "shards").exists()


@pytest.mark.parametrize(
    ("base", "words"),
    [("gpt2", "no place in this model"), ("llama_odd", "the base it was")],
)
def test_the_wrong_base(base, words, tiny, tmp_path):
    train(tiny("llama"), tmp_path / "lora")
    with pytest.raises(shardprep.ShardprepError, match=words):
        shardprep.split(tiny(base), 2, tmp_path / "shards", adapter=tmp_path / "lora")


@pytest.mark.parametrize("in_two_steps", [False, True])
def test_several_adapters_are_merged_in_order(in_two_steps, tiny, tmp_path):
    """The second replaces a weight that the first adapts, so the order shows."""
    a, b, shards = tmp_path / "a", tmp_path / "b", tmp_path / "shards"
    train(tiny("llama"), a, target_modules=["q_proj", "lm_head"]).save_pretrained(tmp_path / "base")
    expected = train(tmp_path / "base", b, target_modules=["q_proj"], modules_to_save=["lm_head"])
    if in_two_steps:
        first = shardprep.split(tiny("llama"), 3, tmp_path / "first", adapter=a)
        shardprep.split(first, 2, shards, adapter=[b])
    else:
        options = ["--adapter", a, "--adapter", b, "--output", shards]
        cli("split", "--model", tiny("llama"), "--tp", 2, *options)
    merged = plain_model(shardprep.merge(shards, tmp_path / "merged"))
    assert relative_error(logits_of(merged), logits_of(expected)) < 1e-5
    shardprep.verify(shards, source=tiny("llama"), adapter=[a, b])
    for wrong, words in [([b, a], "differ from"), (a, "a, then b merged in")]:
        with pytest.raises(shardprep.ShardprepError, match=words):
            shardprep.verify(shards, source=tiny("llama"), adapter=wrong)
