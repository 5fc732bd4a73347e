"""Each kind of adapter that peft writes, against the logits of the model that was not merged."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import shardprep
from shardprep.families import describe
from shardprep.families.blueprint import Role
from shardprep.geometry import cuts
from shardprep.prepare.adapter.low_rank import MARKED_TRANSPOSED
from shardprep.tensors import lora
from support.models import (
    auto_class,
    logits_of,
    make_config,
    plain_model,
    read_tensors,
    relative_error,
    save_model,
)
from support.ranks import outputs_of
from support.tiny_configs import TINY_CONFIGS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SEVEN = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
TABLES = ["embed_tokens", "lm_head"]
NEW_TOKENS = [7, *range(509, 520)]


def train(base, folder, vocabulary=None, embeddings="auto", **options):
    """Saves an adapter with random weights, and returns the logits that peft gives with it."""
    torch.manual_seed(0)
    model = plain_model(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    options = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj"]} | options
    model = peft.get_peft_model(model, peft.LoraConfig(**options)).eval()
    untrained = logits_of(model)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
    model.save_pretrained(folder, save_embedding_layers=embeddings)
    expected = logits_of(model)
    assert relative_error(untrained, expected) > 0.005
    return expected


def merged_logits(base, adapter, tmp_path):
    shards = shardprep.split(base, 2, tmp_path / "shards", adapter=adapter, force=True)
    return logits_of(plain_model(shardprep.merge(shards, tmp_path / f"merged-{adapter.name}")))


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def targets(*names, **options):
    return {"target_modules": list(names), **options}


KINDS = {
    "seven targets": ("qwen3_moe", targets(*SEVEN)),
    "all linears and shared experts": ("deepseek_v3", {"target_modules": "all-linear"}),
    "one stack and the router": ("mixtral", targets(target_parameters=[EXPERTS[0], "gate.weight"])),
    "ranks by parameter": (
        "gpt_oss",
        targets(target_parameters=EXPERTS, rank_pattern={EXPERTS[1]: 2}, use_rslora=True),
    ),
    "a linear as a parameter": ("gpt2", targets(target_parameters=["attn.c_proj.weight"])),
    "whole experts": ("qwen3_moe", {"modules_to_save": ["experts"]}),
    "dora": ("llama_mqa", targets(*SEVEN, *TABLES, use_dora=True)),
    "dora in a mixture": ("qwen2_moe", targets("q_proj", "o_proj", use_dora=True)),
    "dora on Conv1D": ("gpt2", targets("c_attn", "c_proj", use_dora=True, fan_in_fan_out=True)),
    "dora on a scaled table": ("gemma2", targets("embed_tokens", use_dora=True)),
    "all biases": ("opt", {"bias": "all"}),
    "all biases in a mixture": ("gpt_oss", {"bias": "all", "target_parameters": EXPERTS}),
    "the targets' biases": ("qwen2", targets("v_proj", bias="lora_only")),
    "lora_bias": ("phi", targets("v_proj", "dense", "lm_head", lora_bias=True, bias="all")),
    "lora_bias with no bias": ("llama", targets("o_proj", "up_proj", lora_bias=True)),
    "lora_bias in a mixture": ("qwen3_moe", targets("v_proj", lora_bias=True)),
    "more tokens": ("phi", {"vocabulary": 520, "modules_to_save": TABLES}),
    "more tokens, untrained": ("mixtral", {"vocabulary": 520}),
    "more tokens, with loras": ("llama", targets(*TABLES, vocabulary=520)),
    "more tokens, tied": ("llama_tied", targets("embed_tokens", vocabulary=520)),
    "more tokens, in a tied copy": (
        "llama_tied",
        {"vocabulary": 520, "modules_to_save": TABLES[1:]},
    ),
    "more tokens, multimodal": ("gemma3", {"vocabulary": 520, "embeddings": True}),
    "fewer tokens": ("llama_tied", targets("lm_head", vocabulary=505)),
    "some tokens": ("llama", {"trainable_token_indices": [508, 3, 77]}),
    "some tokens, tied": ("gemma2", {"trainable_token_indices": [508, 3, 77]}),
    "some tokens of each": (
        "llama_tied",
        {"trainable_token_indices": {"embed_tokens": [508, 3], "lm_head": [9, 3, 20]}},
    ),
    "new tokens in a mixture": (
        "qwen3_moe",
        {"vocabulary": 520, "trainable_token_indices": NEW_TOKENS},
    ),
    "new tokens alone": (
        "llama_tied",
        {"vocabulary": 520, "embeddings": False, "trainable_token_indices": NEW_TOKENS},
    ),
    "t5's tied head": ("t5", targets("lm_head", "q")),
}


@pytest.mark.parametrize("kind", KINDS)
def test_matches_the_unmerged_model(kind, tiny, ranks, tmp_path):
    base, adapter = tiny(KINDS[kind][0]), tmp_path / "lora"
    expected = train(base, adapter, **KINDS[kind][1])
    assert relative_error(merged_logits(base, adapter, tmp_path), expected) < 1e-5
    for logits, _ in ranks(2).run(outputs_of, "load", tmp_path / "shards", generate=False):
        assert relative_error(logits, expected) < 1e-5
    shardprep.verify(tmp_path / "shards", source=base, adapter=adapter)


@pytest.mark.parametrize("ensure_weight_tying", [False, True])
@pytest.mark.parametrize("modules", [TABLES[:1], TABLES[1:], TABLES], ids="+".join)
@pytest.mark.parametrize("how", ["target_modules", "modules_to_save"])
@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_a_tied_pair(name, how, modules, ensure_weight_tying, tiny, tmp_path):
    base, adapter = tiny(name, tie_word_embeddings=True), tmp_path / "lora"
    expected = train(base, adapter, **{how: [*modules]}, ensure_weight_tying=ensure_weight_tying)
    if ensure_weight_tying:  # which peft applies as it loads
        expected = logits_of(peft.PeftModel.from_pretrained(plain_model(base), adapter))
    assert relative_error(merged_logits(base, adapter, tmp_path), expected) < 1e-5
    config = json.loads((tmp_path / "shards/config.json").read_text())
    has_head = "lm_head.weight" in read_tensors(tmp_path / "merged-lora")
    assert config["tie_word_embeddings"] == ensure_weight_tying != has_head


@pytest.mark.slow
def test_the_experts_of_every_mixture(tmp_path):
    """Their order, names and orientation are peft's guesses, which no file records."""
    seen = set()
    for name, values in TINY_CONFIGS.items():
        config = make_config(name)
        roles = describe(config.to_dict()).roles
        if Role.EXPERTS not in roles.values() or values["model_type"] in seen:
            continue
        seen.add(values["model_type"])
        with torch.device("meta"):
            model = auto_class(config).from_config(config)
        stacks = [key for key, p in model.named_parameters() if p.ndim == 3 and "experts." in key]
        module = model.get_submodule(stacks[0].rpartition(".")[0])
        is_marked = config.get_text_config().model_type in MARKED_TRANSPOSED
        assert getattr(module, "is_transposed", False) == is_marked, name
        base, adapter = save_model(tmp_path / name, name), tmp_path / f"{name}-lora"
        expected = train(base, adapter, **targets(target_parameters=stacks))
        assert relative_error(merged_logits(base, adapter, tmp_path), expected) < 1e-5, name
    assert len(seen) > 5


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("version", [None, "0.18.1", "0.19.0"])
def test_experts_from_an_older_peft(name, version, tiny, tmp_path):
    """Before 0.19 the factors always made the transpose, and 0.19.0 had the two cases swapped."""
    base, adapter = tiny(name, **{"intermediate_size": 128}), tmp_path / "lora"
    expected = train(base, adapter, **targets(target_parameters=EXPERTS))
    factors = load_file(adapter / "adapter_model.safetensors")
    if version == "0.19.0" or name != "gpt_oss":
        for key in [key for key in factors if "lora_A" in key]:
            other = key.replace("lora_A", "lora_B")
            down, up = factors[key].unflatten(0, (4, -1)), factors[other].unflatten(1, (-1, 4))
            factors[key] = up.permute(2, 1, 0).flatten(0, 1).contiguous()
            factors[other] = down.permute(2, 1, 0).flatten(1, 2).contiguous()
    save_file(factors, adapter / "adapter_model.safetensors")
    edit_config(adapter, peft_version=version)
    assert relative_error(merged_logits(base, adapter, tmp_path), expected) < 1e-5


@pytest.mark.parametrize(
    "kind", ["seven targets", "ranks by parameter", "dora", "new tokens alone"]
)
def test_across_blocks(kind, tiny, tmp_path, monkeypatch):
    base, adapter = tiny(KINDS[kind][0]), tmp_path / "lora"
    expected = train(base, adapter, **KINDS[kind][1])
    monkeypatch.setattr(cuts, "BLOCK_ELEMENTS", 3000)
    monkeypatch.setattr(lora, "_BAND_ELEMENTS", 3200)
    cuts.pieces_of.cache_clear()
    try:
        assert relative_error(merged_logits(base, adapter, tmp_path), expected) < 1e-5
    finally:
        cuts.pieces_of.cache_clear()


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("mistral", {"lora_bias": True}, "no option of mistral gives .*q_proj a bias"),
        ("llama", targets("embed_tokens", vocabulary=520), "new rows of lm_head.weight"),
        (
            "llama_tied",
            {"vocabulary": 520, "embeddings": False, "trainable_token_indices": [519]},
            "save_embedding_layers=True",
        ),
    ],
)
def test_what_the_model_cannot_hold(name, options, words, tiny, tmp_path):
    train(tiny(name), tmp_path / "lora", **options)
    with pytest.raises(shardprep.ShardprepError, match=words):
        shardprep.split(tiny(name), 2, tmp_path / "shards", adapter=tmp_path / "lora")


def test_a_classifier_on_a_generators_base(tiny, tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny("llama"))
    peft.get_peft_model(model, peft.LoraConfig("SEQ_CLS")).save_pretrained(tmp_path / "lora")
    with pytest.raises(shardprep.ShardprepError, match=r"SEQ_CLS\. Merge it with peft"):
        shardprep.split(tiny("llama"), 2, tmp_path / "shards", adapter=tmp_path / "lora")
