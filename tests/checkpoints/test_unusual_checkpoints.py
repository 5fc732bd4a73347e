"""Checkpoints with parts left out or left over: they are split, or get advice that works."""

import json
import re

import pytest
import torch
import transformers

import shardprep
from shardprep.families.table.multimodal import MULTIMODAL
from support.models import (
    assert_same_tensors,
    plain_model,
    random_model,
    rank_files,
    read_tensors,
    relative_error,
    write_checkpoint,
)
from support.ranks import load_engine

TOWERS = re.compile(r"vision|visual\.|projector\.|audio")
UP = "model.layers.0.mlp.up_proj.weight"


def refusal(source):
    """By `plan` and `split` alike."""
    with pytest.raises(shardprep.ShardprepError) as planned:
        shardprep.plan(source, 2)
    with pytest.raises(shardprep.ShardprepError) as split:
        shardprep.split(source, 2, source / "out")
    assert str(planned.value) == str(split.value)
    return str(split.value)


@torch.no_grad()
def on_text(model):
    ids = torch.arange(5, 485, 20, device=model.device)[None]
    tokens = model.generate(ids, max_new_tokens=4).tolist() if model.can_generate() else None
    return model(input_ids=ids)[0].cpu(), tokens


def on_text_from(shards):
    return on_text(load_engine("load", shards).module)


def assert_same_on_text(launch, shards, model):
    expected, tokens = on_text(model)
    for output, rank_tokens in launch.run(on_text_from, shards):
        assert relative_error(output, expected) < 1e-5 and rank_tokens == tokens


@pytest.mark.parametrize("name", [name for name, wrapper in MULTIMODAL.items() if not wrapper.text])
def test_a_vision_tower_that_was_removed(name, tiny, ranks, tmp_path, capsys):
    """With keys that would mean something else at the top level of a text model's config."""
    text = json.loads((tiny(name) / "config.json").read_text())["text_config"]
    text |= {"final_logit_softcapping": 0.5} if name == "gemma3" else {}
    if name == "mistral3":
        text |= {"sliding_window": 6, "layer_types": ["full_attention"] * 2}
    changes = {"text_config": text, "repetition_penalty": 0.2}
    tensors = read_tensors(tiny(name))
    whole = plain_model(write_checkpoint(tmp_path / "whole", tiny(name), tensors, **changes))
    # Of Kimi's text model, `save_pretrained` alone calls the layers blocks.
    kept = {
        n.replace(".blocks.", ".layers."): t for n, t in tensors.items() if not TOWERS.search(n)
    }
    source = write_checkpoint(tmp_path / "source", tiny(name), kept, **changes)
    shards = shardprep.split(source, 2, tmp_path / "shards")
    assert "No vision tower" in capsys.readouterr().err
    assert_same_on_text(ranks(2), shards, whole)
    assert_same_on_text(ranks(2), shards, plain_model(shardprep.merge(shards, tmp_path / "merged")))
    shardprep.verify(shards, source=source)


def test_a_text_model_that_cannot_generate_alone_needs_its_tower(tiny, tmp_path):
    kept = {n: t for n, t in read_tensors(tiny("qwen2_vl")).items() if not TOWERS.search(n)}
    assert "lacks visual." in refusal(write_checkpoint(tmp_path, tiny("qwen2_vl"), kept))


@pytest.mark.parametrize("name", MULTIMODAL)
def test_a_vision_tower_that_does_not_fit(name, tiny, tmp_path):
    tensors = read_tensors(tiny(name))
    key = max(n for n in tensors if TOWERS.search(n) and n.endswith("weight") and "pos_" not in n)
    tensor, end = tensors.pop(key), key.split(".", 2)[-1]
    assert end in refusal(write_checkpoint(tmp_path, tiny(name), tensors))
    assert "shape" in refusal(write_checkpoint(tmp_path, tiny(name), tensors | {key: tensor[1:]}))
    extra = {key: tensor, f"{key}_too": tensor}
    assert "no place" in refusal(write_checkpoint(tmp_path, tiny(name), tensors | extra))


def test_a_text_config_beside_a_vision_tower(tiny, ranks, tmp_path):
    text = json.loads((tiny("qwen3_5") / "config.json").read_text())["text_config"]
    write_checkpoint(tmp_path, tiny("qwen3_5"), read_tensors(tiny("qwen3_5")))
    (tmp_path / "config.json").write_text(json.dumps(text))
    shards = shardprep.split(tmp_path, 2, tmp_path / "shards")
    assert_same_on_text(ranks(2), shards, plain_model(tmp_path))


@pytest.mark.parametrize("name", ["qwen3", "phi", "gpt_neox"])
def test_an_embedding_model_with_a_generators_config(name, tiny, ranks, tmp_path):
    model = plain_model(tiny(name)).base_model
    source = write_checkpoint(tmp_path / "source", tiny(name), model.state_dict())
    assert_same_on_text(ranks(2), shardprep.split(source, 2, tmp_path / "shards"), model)


def test_a_head_that_may_have_been_lost(tiny, ranks, tmp_path):
    tensors = {n: t for n, t in read_tensors(tiny("llama")).items() if n != "lm_head.weight"}
    message = refusal(write_checkpoint(tmp_path, tiny("llama"), tensors))
    assert 'architectures there to ["LlamaModel"]' in message and "tie_word_embeddings" in message
    for cure in ({"architectures": ["LlamaModel"]}, {"tie_word_embeddings": True}):
        write_checkpoint(tmp_path, tiny("llama"), tensors, **cure)
        shards = shardprep.split(tmp_path, 2, tmp_path / "shards", force=True)
        assert_same_on_text(ranks(2), shards, plain_model(tmp_path))


def test_a_classifier_that_does_not_fit(tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    random_model("llama", model_class=kind, num_labels=3).save_pretrained(like := tmp_path / "like")
    tensors = read_tensors(like)
    assert "score.weight has shape [3, 128]" in refusal(
        write_checkpoint(tmp_path, like, tensors, id2label=None)
    )
    biased = tensors | {"score.bias": torch.ones(3)}
    assert "holds score.bias" in refusal(write_checkpoint(tmp_path, like, biased))


@pytest.mark.parametrize(
    "name", ["Qwen2ForRewardModel", "Qwen2ForScoring", "OwnQwenForSequenceClassification"]
)
def test_a_class_that_is_the_repositorys_own(name, tiny, tmp_path):
    tensors = plain_model(tiny("qwen2")).base_model.state_dict()
    head = {"score.0.weight": torch.ones(128, 128), "score.2.weight": torch.ones(1, 128)}
    changes = {"architectures": [name], "auto_map": {"AutoModel": f"own.{name}"}}
    message = refusal(write_checkpoint(tmp_path, tiny("qwen2"), tensors | head, **changes))
    assert name in message and "own code" in message and "same save" not in message
    changes["architectures"] = ["Qwen2ForSequenceClassification"]
    assert changes["architectures"][0] in message
    write_checkpoint(
        tmp_path, tiny("qwen2"), tensors | {"score.weight": torch.ones(2, 128)}, **changes
    )
    shardprep.split(tmp_path, 2, tmp_path / "out")


def test_a_class_that_transformers_lacks_for_the_type(tiny, tmp_path):
    write_checkpoint(tmp_path, tiny("granite"), None, architectures=["XForTokenClassification"])
    with pytest.raises(shardprep.ShardprepError, match="GraniteForCausalLM, GraniteModel"):
        shardprep.plan(tmp_path)


def test_a_built_in_type_with_a_leftover_auto_map(tiny, tmp_path):
    changes = {"model_type": "bert", "auto_map": {"AutoConfig": "own.Config"}}
    message = refusal(write_checkpoint(tmp_path, tiny("llama"), None, **changes))
    assert "'bert' is not supported" in message and "own code" not in message


@pytest.mark.parametrize(("name", "key"), [("llama", "k_proj.weight"), ("gemma3", "fc1.bias")])
def test_tensors_that_zero_3_saved_empty(name, key, tiny, tmp_path):
    tensors = {n: torch.zeros(0) if key in n else t for n, t in read_tensors(tiny(name)).items()}
    assert "ZeRO-3" in refusal(write_checkpoint(tmp_path, tiny(name), tensors))


@pytest.mark.parametrize("zipped", [True, False])
def test_saved_parameters(zipped, tiny, tiny_shards, tmp_path):
    """Those of a loaded model carry attributes, as any tensor may."""
    parameters = dict(plain_model(tiny("llama_tied")).named_parameters())
    parameters[UP] = parameters[UP].detach()
    parameters[UP].marked = True
    path = write_checkpoint(tmp_path, tiny("llama_tied"), None) / "pytorch_model.bin"
    torch.save(parameters, path, _use_new_zipfile_serialization=zipped)
    shards = shardprep.split(tmp_path, 2, tmp_path / "shards")
    assert rank_files(shards) == rank_files(tiny_shards("llama_tied", 2))


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_no_shared_experts(stored, quantize, tiny, ranks, tmp_path):
    like = tiny("deepseek_v3", n_shared_experts=0)
    tensors = {n: t for n, t in read_tensors(like).items() if stored or t.numel()}
    source = write_checkpoint(tmp_path / "source", like, tensors)
    shards = shardprep.split(source, 2, tmp_path / "shards", quantize=quantize)
    shardprep.verify(shards, source=source)
    merged = plain_model(shardprep.merge(shards, tmp_path / "merged"))
    assert_same_on_text(ranks(2), shards, merged)
    if not quantize:
        assert_same_tensors(merged.state_dict(), plain_model(like).state_dict())


@pytest.mark.parametrize("activation", ["prelu", "xielu"])
def test_activations_with_weights(activation, tiny, ranks, tmp_path):
    source = tiny("qwen2_moe", hidden_act=activation)
    shards = shardprep.split(shardprep.split(source, 3, tmp_path / "three"), 2, tmp_path / "two")
    assert_same_on_text(ranks(2), shards, plain_model(source))
    assert_same_tensors(read_tensors(shardprep.merge(shards, tmp_path / "m")), read_tensors(source))


@pytest.mark.parametrize(
    "keys", [{"mlp_only_layers": [0]}, {"decoder_sparse_step": 2}, {"num_local_experts": 9}]
)
def test_keys_that_qwen3_5_moe_ignores(keys, tiny, tiny_shards, tmp_path):
    like = tiny("qwen3_5_moe_text")
    source = write_checkpoint(tmp_path, like, read_tensors(like), **keys)
    assert_same_tensors(plain_model(source).state_dict(), plain_model(like).state_dict())
    shards = shardprep.split(source, 2, tmp_path / "shards")
    assert rank_files(shards) == rank_files(tiny_shards("qwen3_5_moe_text", 2))


def test_slow_but_exact_is_refused_before_the_split(tiny, ranks, tmp_path):
    like, slow = tiny("bloom"), {"pretraining_tp": 2, "slow_but_exact": True}
    assert "slow_but_exact" in refusal(write_checkpoint(tmp_path, like, read_tensors(like), **slow))
    write_checkpoint(tmp_path, tmp_path, None, slow_but_exact=False)
    assert_same_on_text(ranks(2), shardprep.split(tmp_path, 2, tmp_path / "out"), plain_model(like))


@pytest.mark.parametrize("file", ["model-00001-of-00002.safetensors", "model.Q4_K_M.gguf"])
def test_plan_refuses_weights_that_split_would(file, tiny, tmp_path):
    (write_checkpoint(tmp_path, tiny("llama"), None) / file).touch()
    assert "has no weights" in refusal(tmp_path)
