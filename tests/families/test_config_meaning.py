"""A folder means what the Auto classes make of it."""

import json
import runpy
import shutil

import pytest
import torch
import transformers

import shardprep
from shardprep import families
from shardprep.families.configs.config import LOADS_AS
from shardprep.families.configs.schema import RECORD, schema_of
from shardprep.families.table.multimodal import MULTIMODAL
from shardprep.shards.checks import record_of
from shardprep.shards.manifest import seal
from support.comparing import assert_right
from support.flips import sample, these_or_all
from support.models import (
    assert_same_tensors,
    plain_model,
    prompts,
    random_model,
    read_tensors,
    relative_error,
    tokens_of,
    write_checkpoint,
)
from support.processes import ROOT
from support.ranks import ROUTES, load_engine
from support.tiny_configs import TINY_CONFIGS


def edited(like, folder, **changes):
    return write_checkpoint(folder, like, read_tensors(like), **changes)


def test_the_record_of_transformers_is_current():
    record = runpy.run_path(ROOT / "scripts/record_transformers.py")["record"]
    assert RECORD.read_text() == record(), "run scripts/record_transformers.py"


@pytest.mark.oldest
@pytest.mark.parametrize("route", ROUTES)
def test_mistral_with_layer_types(route, tiny, ranks, tmp_path):
    kinds = ["full_attention", "sliding_attention"]
    source = edited(tiny("mistral"), tmp_path / "source", layer_types=kinds)
    assert type(plain_model(source)) is transformers.MinistralForCausalLM
    assert_right(ranks(2), source, shardprep.split(source, 2, tmp_path / "shards"), route)


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"repetition_penalty": 0.2}),
        ("t5", {"num_beams": 3, "no_repeat_ngram_size": 1}),
        ("mistral3", {"repetition_penalty": 0.2}),
    ],
)
@pytest.mark.parametrize("own_file", [None, "not JSON"])
def test_generation_settings_in_the_config(name, settings, own_file, tiny, ranks, tmp_path):
    source = edited(tiny(name), tmp_path / "source", **settings)
    if own_file:
        (source / "generation_config.json").write_text(own_file)
    assert tokens_of(plain_model(source)) != tokens_of(plain_model(tiny(name)))
    assert_right(ranks(2), source, shardprep.split(source, 2, tmp_path / "shards"))


def test_generation_config_json_wins(tiny, ranks, tmp_path):
    source = edited(tiny("llama"), tmp_path / "source", repetition_penalty=0.2)
    shutil.copy(tiny("llama") / "generation_config.json", source)
    assert_right(ranks(2), tiny("llama"), shardprep.split(source, 2, tmp_path / "shards"))


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
@pytest.mark.parametrize(
    "settings",
    [
        {"max_new_tokens": 0},
        {"num_return_sequences": 2},
        {"num_return_sequences": 3, "num_beams": 2},
        {"early_stopping": "yes"},
        {"cache_implementation": "novel"},
    ],
)
def test_generation_settings_that_transformers_rejects(settings, file, tiny, tmp_path):
    source = edited(tiny("llama"), tmp_path, **settings if file == "config.json" else {})
    if file != "config.json":
        (source / file).write_text(json.dumps(settings))
    with pytest.raises(ValueError):
        plain_model(source)
    with pytest.raises(shardprep.ShardprepError, match=f"{file} gives {next(iter(settings))}"):
        shardprep.plan(source)


def test_shards_with_such_settings_still_load(tiny, tiny_shards, ranks, tmp_path):
    shards = shutil.copytree(tiny_shards("llama", 2), tmp_path / "shards")
    (shards / "generation_config.json").write_text('{"num_return_sequences": 2}')
    assert_right(ranks(2), tiny("llama"), shardprep.split(shards, 2, tmp_path / "edited"))


@pytest.mark.oldest
@pytest.mark.parametrize("named", ["eager", "flash_attention_2", "no-such-org/no-such-kernel"])
def test_gemma2_keeps_its_cap_on_scores(named, tiny, ranks, tmp_path):
    """The oldest transformers' default, sdpa, leaves it out, so can't stand in for these."""
    like = tiny("gemma2", attn_logit_softcapping=0.05)
    eager = edited(like, tmp_path / "eager", attn_implementation="eager")
    source = edited(like, tmp_path / "source", attn_implementation=named)
    assert_right(ranks(2), eager, shardprep.split(source, 2, tmp_path / "shards"))


def test_a_checkpoints_code_is_never_run(tiny, ranks, tmp_path):
    code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    shards = shardprep.split(edited(tiny("llama"), tmp_path, auto_map=code), 2, tmp_path / "out")
    (shards / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert_right(ranks(2), tiny("llama"), shards)
    assert not (tmp_path / "ran").exists()


@pytest.mark.oldest
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("named", "built_in"), LOADS_AS.items())
def test_a_type_that_loads_as_another(named, built_in, route, tiny, ranks, tmp_path):
    code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    source = edited(tiny(built_in), tmp_path / "source", model_type=named, auto_map=code)
    shards = shardprep.split(source, 3, tmp_path / "shards")
    assert_right(ranks(3), tiny(built_in), shards, route)
    merged = shardprep.merge(shards, tmp_path / "merged")
    assert json.loads((merged / "config.json").read_text())["model_type"] == named
    assert_same_tensors(read_tensors(merged), read_tensors(source))


def with_ties(like, folder, top, text, head):
    """None leaves the key out."""
    config = json.loads((like / "config.json").read_text())
    for holder, tied in ((config, top), (config["text_config"], text)):
        holder.pop("tie_word_embeddings", None)
        holder |= {} if tied is None else {"tie_word_embeddings": tied}
    tensors = {n: t for n, t in read_tensors(like).items() if head or "lm_head" not in n}
    (write_checkpoint(folder, like, tensors) / "config.json").write_text(json.dumps(config))
    return folder


def untied(name, folder):
    text = TINY_CONFIGS[name]["text_config"] | {"tie_word_embeddings": False}
    random_model(name, tie_word_embeddings=False, text_config=text).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", these_or_all(("gemma3", "llama4", "llava"), MULTIMODAL))
@pytest.mark.parametrize(("top", "text"), [(True, False), (False, True)])
def test_tying_in_every_wrapper(name, top, text, ranks, tmp_path):
    like = untied(name, tmp_path / "like")
    source = with_ties(like, tmp_path / "source", top, text, head=False)
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        source, output_loading_info=True
    )
    if report["missing_keys"]:
        with pytest.raises(shardprep.ShardprepError, match=r"lacks \S*lm_head.weight"):
            shardprep.plan(source)
        source = with_ties(like, source, top, text, head=True)
    shards = shardprep.split(source, 2, tmp_path / "shards")
    assert_right(ranks(2), source, shards)
    merged = shardprep.merge(shards, tmp_path / "merged")
    assert_same_tensors(plain_model(merged).state_dict(), plain_model(source).state_dict())

    (source / "model.safetensors").unlink()
    stored = model.state_dict(keep_vars=True)
    of_text = {p for n, p in stored.items() if "language_model" in n or "lm_head" in n}
    assert shardprep.plan(source)["weight_bytes"] == sum(p.nbytes for p in of_text)


def test_a_head_that_the_shards_tie_and_their_config_does_not(tiny, ranks, tmp_path):
    """As in Llama 4 shards that were tied by the top level of their config."""
    source = with_ties(tiny("llama4"), tmp_path / "source", True, True, head=False)
    shards = shardprep.split(source, 2, tmp_path / "shards")
    shutil.copy(with_ties(source, tmp_path / "other", True, False, False) / "config.json", shards)
    fields = json.loads((shards / "shardprep.json").read_text())
    fields["files"]["config.json"] = record_of(shards / "config.json")
    del fields["checksum"]
    (shards / "shardprep.json").write_bytes(seal(json.dumps(fields).encode()[:-1] + b","))
    assert_right(ranks(2), source, shards)
    merged = shardprep.merge(shards, tmp_path / "merged")
    assert_same_tensors(plain_model(merged).state_dict(), plain_model(source).state_dict())


@pytest.mark.parametrize("name", ["mistral3", "t5_gated"])
def test_a_config_alone_counts_a_head_that_is_tied_only_by_default(name, tiny, tmp_path):
    """Mistral Small 3 and FLAN-T5 store their own, which transformers then keeps."""
    if name == "mistral3":
        with_ties(tiny(name), tmp_path, None, None, head=True)
    else:
        edited(tiny(name), tmp_path)
    stored = [kind["name"] for kind in shardprep.plan(tmp_path, 2)["tensors"]]
    (tmp_path / "model.safetensors").unlink()
    (head,) = [name for name in stored if "lm_head" in name]
    assert head in [kind["name"] for kind in shardprep.plan(tmp_path, 2)["tensors"]]


@torch.no_grad()
def first_output(model):
    inputs = {key: value.to(model.device) for key, value in prompts(model.config).items()}
    inputs["input_ids"][:, -1] = 2  # T5's classifier reads the last end token
    if model.config.is_encoder_decoder and hasattr(model, "decoder"):
        inputs["decoder_input_ids"] = inputs["input_ids"]
    return type(model), model(**inputs)[0].cpu()


def first_output_of(shards):
    return first_output(load_engine("load", shards).module)


def other_classes():
    first = {config["model_type"]: name for name, config in reversed(TINY_CONFIGS.items())}
    cases = [
        (first[model_type], auto)
        for model_type in families.SUPPORTED
        if model_type not in LOADS_AS
        for auto, name in schema_of(model_type).classes.items()
        if not name.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
    ]
    always = [case for case in cases if case[0] == "t5"]
    return sorted({*always, *sample(cases, 8)})


@pytest.mark.parametrize(("name", "auto"), other_classes())
def test_every_auto_class(name, auto, ranks, tmp_path):
    labels = 2 if auto.endswith("QuestionAnswering") else 3
    model = random_model(name, model_class=getattr(transformers, auto), num_labels=labels)
    model.save_pretrained(tmp_path)
    kind, expected = first_output(plain_model(tmp_path))
    assert kind is type(model)
    shards = shardprep.split(tmp_path, 2, tmp_path / "shards")
    for rank_kind, output in ranks(2).run(first_output_of, shards):
        assert rank_kind is kind and relative_error(output, expected) < 1e-5
