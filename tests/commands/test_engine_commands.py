"""The commands that `split`, `info`, `plan` and the card print for vLLM and SGLang."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

import shardprep
from shardprep.commands.info import info_text
from shardprep.commands.reports import plan_table, split_summary
from shardprep.launch.engines import ENGINES
from support.engines.environments import ENGINES as CHECKED
from support.models import write_checkpoint
from support.processes import TESTS, cli
from support.shell import engines_arguments, opened_by_the_plugin, option, printed_commands

SOURCE = TESTS / "released/source"  # 6 heads in 2 groups, one layer, a tied head, no tokenizer
SGLANG = ["python", "-m", "sglang.launch_server", "--model-path"]
NAMES = [
    *("my model (v2)", "-tp2", "--config", "it's $HOME; `ls` & *", "~copy", "a\nb\tc\x1b"),
    *("modèle 模型", 'say "hi" \\ !$', "=x #1"),
]


@pytest.mark.parametrize("name", NAMES)
def test_any_folders_name_reaches_the_engines(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = Path(shutil.copytree(TESTS / "released/format-1", name))
    address = f"./{name}"
    for text in (split_summary(address), info_text(shardprep.info(address))):
        vllm, sglang = engines_arguments(printed_commands(text), tmp_path)
        assert vllm == ["vllm", "serve", vllm[2], "--load-format", "shardprep", "-tp", "2"]
        assert sglang == [*SGLANG, vllm[2], "--tp-size", "2"]
        assert folder.samefile(vllm[2]) and vllm[2][0] not in "-~"
    assert os.listdir() == [name]
    shortcut = re.search("shardprep generate (.*) --prompt", split_summary(address))[1]
    assert engines_arguments([f"vllm {shortcut}"], tmp_path) == [["vllm", vllm[2]]]


def test_a_plan_can_be_followed_as_printed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(SOURCE, name := "-it's a $model")
    text = plan_table(shardprep.plan(name, 2, dtype="float16"))
    deepspeed, *engines = engines_arguments(printed_commands(text), tmp_path)
    assert deepspeed == ["deepspeed", "--num_gpus", "2", "script.py"] and len(engines) == 2
    assert f"shardprep.load({f'{name}-tp2'!r})" in text
    for words in engines:
        manifest = opened_by_the_plugin(words).manifest
        assert (manifest.plan.tp, manifest.dtype) == (2, "F16")
    assert "split" not in shardprep.plan(f"{name}-tp2", 2)["commands"]
    again = printed_commands(plan_table(shardprep.plan(f"{name}-tp2", 2, quantize="int8")))
    assert opened_by_the_plugin(engines_arguments(again, tmp_path)[-1]).manifest.quantize == "int8"


def test_on_the_hub(hub, tmp_path, monkeypatch):
    shutil.copytree(TESTS / "released/format-1", tmp_path / "repo/tp 3")
    hub.publish("org/many", tmp_path / "repo")
    shutil.copytree(TESTS / "released/format-1-int8", tmp_path / "branch/tp 3")
    hub.publish("org/many", tmp_path / "branch", branch="int8")
    hub.publish("org/one", TESTS / "released/format-1", branch="v1.0")
    env = hub.environment(tmp_path / "home")

    def printed(folder, *arguments):
        (tmp_path / folder).mkdir()
        lines = printed_commands(cli("info", *arguments, env=env).stdout)
        return engines_arguments(lines, tmp_path / folder, env)

    vllm, sglang = printed("a", "org/one", "--revision", "v1.0")
    assert vllm[2:4] == sglang[4:6] == ["org/one", "--revision=v1.0"]

    for words in printed("b", "org/many/tp 3"):
        extra = json.loads(option(words, "--model-loader-extra-config"))
        assert extra == {"url": "org/many/tp 3"} and "./many-tp 3" in words
    assert (tmp_path / "b/many-tp 3/config.json").exists()
    assert not list(tmp_path.glob("b/*/rank-*"))

    vllm, _ = printed("c", "org/many/tp 3", "--revision", "int8")
    monkeypatch.chdir(tmp_path / "c")
    assert opened_by_the_plugin(vllm).manifest.quantize == "int8"
    shardprep.verify(vllm[2])


def commands(model, tp, folder, **changes):
    report = shardprep.plan(write_checkpoint(folder, model, None, **changes), tp)
    return report["commands"], " ".join(report["advice"])


def sizes(line):
    return " ".join(re.findall(r"-(?:tp|pp|-\w+-size) \d+|--enable\S+|--is-\S+", line))


WIDE = {"hidden_size": 1536, "head_dim": 128, "num_attention_heads": 12, "num_key_value_heads": 4}
WIDE |= {"intermediate_size": 3072, "num_hidden_layers": 6, "vocab_size": 1000}
WIDE |= {"tie_word_embeddings": False}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
MIXTURE = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
MIXTURE |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}


@pytest.mark.parametrize(
    ("changes", "tp", "vllm", "sglang", "cause"),
    [
        ({}, 4, "-tp 4", "--tp-size 4", ""),
        ({}, 3, "-tp 1 -pp 3", "--tp-size 1 --pp-size 3", "the 4 key/value heads"),
        ({}, 8, "-tp 4 -pp 2", "--tp-size 4 --pp-size 2", "the 12 attention heads"),
        ({}, 7, "-tp 4", "--tp-size 4", "the 12 attention heads"),  # more stages than layers
        ({}, 12, "-tp 4 -pp 3", "--tp-size 4 --pp-size 3", "the padded vocabulary, 1024"),
        ({"vocab_size": 1500}, 12, "-tp 12", "--tp-size 12", ""),
        ({"tie_word_embeddings": True}, 3, "-tp 1 -pp 3", "--tp-size 2", "heads"),
        ({"intermediate_size": 3074}, 4, "-tp 2 -pp 2", "--tp-size 2 --pp-size 2", "MLP's width"),
        (FP8 | {"intermediate_size": 768}, 4, "-tp 2 -pp 2", "--tp-size 2 --pp-size 2", "of 128"),
        (MIXTURE, 4, "-tp 4", "--tp-size 4", ""),
        (MIXTURE | FP8, 2, "-tp 2", "--tp-size 2", ""),
        (MIXTURE | FP8, 4, "-tp 4 --enable-expert-parallel", "--tp-size 4 --ep-size 4", ""),
        (MIXTURE | FP8 | {"num_experts": 6}, 4, "-tp 2 -pp 2", "--tp-size 2 --pp-size 2", "of 128"),
        (
            {"architectures": ["LlamaForSequenceClassification"]},
            *(2, "-tp 2", "--tp-size 2 --is-embedding", ""),
        ),
    ],
)
def test_sizes_that_the_engines_accept(changes, tp, vllm, sglang, cause, tmp_path):
    lines, advice = commands(SOURCE, tp, tmp_path, **WIDE | changes)
    assert (sizes(lines["vllm"]), sizes(lines["sglang"])) == (vllm, sglang)
    assert cause in advice and ("can't use" in advice) == bool(cause)


def test_shards_give_the_sizes_that_their_plan_gave(tiny, tiny_shards):
    for name, tp in [("qwen3_moe", 2), ("llama", 3), ("gemma3", 2), ("gpt_oss", 2)]:
        planned = shardprep.plan(tiny(name), tp)["commands"]
        stored = shardprep.info(tiny_shards(name, tp))["commands"]
        assert {e: sizes(planned[e]) for e in ("vllm", "sglang")} == {
            engine: sizes(line) for engine, line in stored.items()
        }


def test_no_command_for_an_engine_without_the_class(tiny_shards, tmp_path):
    t5, bloom = (shardprep.info(tiny_shards(name, 2)) for name in ("t5_gated", "bloom"))
    assert not t5["commands"] and re.search("vLLM .* and SGLang .* have no class", info_text(t5))
    assert list(bloom["commands"]) == ["vllm"] and "has no class" in info_text(bloom)
    lines, advice = commands(SOURCE, 2, tmp_path, architectures=None)
    assert list(lines) == ["split", "deepspeed"] and "architectures" in advice


def test_remote_code_is_named_and_never_trusted(tmp_path):
    source = shutil.copytree(SOURCE, tmp_path / "source")
    assert "trust" not in plan_table(shardprep.plan(source, 2))
    (source / "tiktoken.model").write_text("IQ== 0\n")
    report = shardprep.info(shardprep.split(source, 2, tmp_path / "shards"))
    assert "trust" not in str(report["commands"])
    assert "add --trust-remote-code" in info_text(report)


def test_other_advice(tmp_path):
    advice = " ".join(shardprep.info(TESTS / "released/format-1-int8")["advice"])
    assert "--tokenizer-path" in advice
    source = shutil.copytree(SOURCE, tmp_path / "source")
    (source / "modules.json").write_text("[]")
    shards = shardprep.split(source, 2, tmp_path / "shards")
    assert shardprep.info(shards)["commands"]["sglang"].endswith("--is-embedding")


def test_other_layouts_keep_their_own_commands():
    report = shardprep.info(TESTS / "released/format-2/vllm")
    assert not report["commands"] and "--load-format shardprep" not in info_text(report)
    assert list(shardprep.plan(SOURCE, 2, layout="vllm")["commands"].values()) == [
        f"shardprep split --model {SOURCE} --tp 2 --layout=vllm"
    ]


def test_the_record_is_of_the_releases_that_are_checked():
    """If not, run scripts/record_engines.py."""
    for engine in ENGINES:
        assert engine.release == f"{engine.name} {CHECKED[engine.name.lower()].version}"
