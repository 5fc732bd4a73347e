"""Which weights a folder stands for, `--config`, and the dtype of master weights."""

import json
import shutil

import pytest
import torch

import shardprep
from support import hub_protocol
from support.models import (
    rank_files,
    read_tensors,
    save_tokenizer,
    write_checkpoint,
)
from support.processes import cli
from support.training import checks


@pytest.fixture
def run(runs):
    return runs(2) / "zero3"


@pytest.fixture
def split(run, tmp_path):
    """The rank files of a split into a new folder."""

    def files(source, **options):
        output = tmp_path / f"shards-{len(list(tmp_path.iterdir()))}"
        return rank_files(shardprep.split(source, 2, output, **{"config": run / "base"} | options))

    return files


def test_every_command_asks_for_the_config(run, tmp_path):
    source, shards, config = run / "run", tmp_path / "shards", ["--config", run / "base"]
    commands = [
        ["plan", "--model", source, "--json"],
        ["split", "--model", source, "--tp", 2, "--output", shards],
        ["verify", shards, "--source", source],
        ["merge", source, "--output", tmp_path / "merged"],
    ]
    results = {}
    for command in commands:
        assert "ZeRO checkpoint. Add --config" in cli(*command, status=1).stderr
        results[command[0]] = cli(*command, *config)
    assert json.loads(results["plan"].stdout)["dtype"] == "bfloat16"
    assert "master weights" in results["split"].stderr and "bfloat16" in results["split"].stderr
    assert (shards / "tokenizer.json").read_bytes() == (run / "base/tokenizer.json").read_bytes()
    assert {t.dtype for t in read_tensors(tmp_path / "merged").values()} == {torch.bfloat16}
    with pytest.raises(shardprep.ShardprepError, match="differ from"):
        shardprep.verify(shards, source=source / "global_step1", config=run / "base")


def test_finding_the_step(run, split, tmp_path):
    copy, last = checks.copy_of(run, tmp_path), split(run / "run/global_step2")
    assert split(copy) == split(copy / "latest") == last != split(copy / "global_step1")
    (copy / "global_step2").rename(copy / "checkpoint-2")
    assert "global_step2, which is missing" in checks.refusal(copy, run, tmp_path)
    (copy / "latest").write_text("checkpoint-2\r\n", "utf-16")
    assert split(copy) == last
    (copy / "latest").unlink()
    (copy / "checkpoint-2").rename(copy / "pytorch_model")
    assert "global_step1, pytorch_model. Give one" in checks.refusal(copy, run, tmp_path)
    shutil.rmtree(copy / "global_step1")
    assert split(copy) == last


def test_ordinary_weights_win_unless_they_are_empty(run, split, tmp_path, capsys):
    copy, trained = checks.copy_of(run, tmp_path), split(run / "run")
    weights = read_tensors(run / "base")
    write_checkpoint(copy, run / "base", weights)
    assert split(copy) == split(run / "base")
    assert f"give {copy}/global_step2 with --config {copy}" in capsys.readouterr().err
    assert split(copy / "global_step2", config=copy) == trained
    for left in ({}, weights | {"model.norm.weight": torch.zeros(0)}):
        assert split(write_checkpoint(copy, run / "base", left)) == trained
    (copy / "model.safetensors").unlink()
    index = {"weight_map": dict.fromkeys(weights, "model-00001-of-00001.safetensors")}
    (copy / "model.safetensors.index.json").write_text(json.dumps(index))
    assert split(copy) == trained


def test_the_folders_own_config_and_tokenizer_win(run, tmp_path, capsys):
    copy, base = checks.copy_of(run, tmp_path), shutil.copytree(run / "base", tmp_path / "base")
    write_checkpoint(copy, base, None, max_position_embeddings=4096, dtype="float16")
    save_tokenizer(copy)
    save_tokenizer(base, chat_template="of another tokenizer")
    (base / "README.md").write_text("---\nlicense: mit\n---\n")
    shards = shardprep.split(copy, 2, tmp_path / "shards", config=base)
    assert "config.json of its own" in capsys.readouterr().err
    config = json.loads((shards / "config.json").read_text())
    assert (config["max_position_embeddings"], config["dtype"]) == (4096, "float16")
    assert (shards / "generation_config.json").exists()
    assert not (shards / "chat_template.jinja").exists()
    assert json.loads((shards / "shardprep.json").read_text())["licence"] == {"license": "mit"}


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model_fsdp.bin"])
def test_whole_weights_as_accelerate_saves_them(name, run, split, tmp_path):
    (folder := tmp_path / "state").mkdir()
    shutil.copy(run / "base/model.safetensors", folder / name)
    with pytest.raises(shardprep.ShardprepError, match="add --config"):
        split(folder, config=None)
    assert split(folder) == split(run / "base")


def test_a_config_that_is_of_no_use(run, split, tiny, tiny_shards, tmp_path):
    for source, config, words in [
        (run / "run", tiny("llama_odd"), "config.json implies"),
        (run / "run", run / "run", "has no config.json. Give --config"),
        (tiny_shards("llama", 2), run / "base", "Leave out --config"),
    ]:
        with pytest.raises(shardprep.ShardprepError, match=words):
            split(source, config=config)
    with pytest.raises(shardprep.ShardprepError, match="never changes"):
        copy = checks.copy_of(run, tmp_path)
        shardprep.split(copy, 2, copy, config=run / "base", force=True)


@pytest.mark.parametrize("kind", ["zero3", "accelerate"])
def test_from_the_hub(kind, runs, split, hub, tmp_path, monkeypatch):
    monkeypatch.setattr(hub_protocol, "is_large", lambda name: name.endswith((".pt", ".distcp")))
    run = runs(2) / kind
    hub.publish("org/run", run / "run")
    hub.publish("org/base", run / "base")
    options = ["--model", "org/run", "--config", "org/base", "--output", tmp_path / "streamed"]
    cli("split", "--tp", 2, *options, env=hub.environment(tmp_path / "home"))
    assert rank_files(tmp_path / "streamed") == split(run / "run", config=run / "base")
    assert not [p for p in (tmp_path / "home").rglob("*") if p.suffix in (".pt", ".distcp")]
