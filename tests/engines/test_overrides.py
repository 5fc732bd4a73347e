"""`config={...}` means what the same values would mean in config.json."""

import json

import pytest

import shardprep
from shardprep.engines.deepspeed.overrides import as_json, overridden
from support.models import logits_of, plain_model, read_tensors, relative_error, write_checkpoint
from support.ranks import ROUTES, outputs_of, rank

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.oldest
@pytest.mark.parametrize("route", ROUTES)
def test_a_longer_context(route, ranks, tiny, tiny_shards, tmp_path):
    source, config = tiny("llama"), {"max_position_embeddings": 512, "rope_parameters": YARN}
    edited = config | {"rope_parameters": config_of(source)["rope_parameters"] | YARN}
    expected = logits_of(
        plain_model(write_checkpoint(tmp_path, source, read_tensors(source), **edited))
    )
    assert relative_error(logits_of(plain_model(source)), expected) > 0.01
    for logits, _ in ranks(2).run(outputs_of, route, tiny_shards("llama", 2), False, config=config):
        assert relative_error(logits, expected) < 1e-5


@pytest.mark.parametrize(
    ("name", "config", "words"),
    [
        ("llama", {"num_hidden_layers": 1}, "weights, their shapes"),
        ("llama", {"num_attention_heads": 4}, "weights, their shapes"),
        ("llama", {"tie_word_embeddings": True}, "weights, their shapes"),
        ("opt", {"max_position_embeddings": 4096}, "weights, their shapes"),
        ("deepseek_v3", {"rope_interleave": False}, "how they are read"),
        ("gemma3", {"vision_config": {"num_attention_heads": 1}}, "how they are read"),
        ("llama", {"model_type": "mistral"}, "can't change model_type"),
        ("llama", {"max_positon_embeddings": 4096}, "Check its spelling"),
        ("llama", {"max_position_embeddings": "long"}, "With the values of config="),
        ("llama", {"rope_scaling": YARN}, "keeps rope_scaling in rope_parameters"),
        ("gpt2", {"max_position_embeddings": 9}, "keeps max_position_embeddings in n_positions"),
        ("gemma3", {"max_position_embeddings": 9}, '{"text_config": {"max_position_embeddings"'),
        ("llama", {"rms_norm_eps": object()}, "takes a dict"),
        ("llama", "config.json", "takes a dict"),
    ],
)
def test_refusals(name, config, words, tiny):
    with pytest.raises(shardprep.ShardprepError) as refusal:
        overridden(config_of(tiny(name)), as_json(config))
    assert words in str(refusal.value)


def test_a_text_config_keeps_its_other_values(tiny):
    stored = config_of(tiny("gemma3"))
    changed = overridden(stored, {"text_config": {"max_position_embeddings": 9}})
    assert changed["text_config"] == stored["text_config"] | {"max_position_embeddings": 9}


def differing(folder, name, values):
    shardprep.load(folder, **{name: values[rank()]})


@pytest.mark.parametrize(
    ("name", "values"), [("config", [None, {"rms_norm_eps": 0.1}]), ("cuda_graph", [True, False])]
)
def test_ranks_must_agree(name, values, ranks, tiny_shards):
    message = ranks(2).refusal(differing, tiny_shards("llama", 2), name, values)
    assert f"different {name}=" in message
