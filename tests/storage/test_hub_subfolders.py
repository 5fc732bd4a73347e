"""Models, adapters, tokenizers and shards in a repo's subfolders, and on its branches."""

import json
import shutil

import peft
import pytest

import shardprep
from shardprep.storage.location import Origin
from support.hub import error_of
from support.models import folder_bytes, plain_model, rank_files, save_tokenizer
from support.processes import TESTS, cli

RELEASED = TESTS / "released"


def test_a_model_an_adapter_and_a_tokenizer_in_subfolders(hub, tiny, tmp_path):
    repo, shards, env = tmp_path / "repo", tmp_path / "shards", hub.environment(tmp_path / "home")
    shutil.copytree(tiny("opt"), repo)
    shutil.copytree(tiny("llama"), repo / "runs/step=5")
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(plain_model(tiny("llama")), lora).save_pretrained(repo / "lora")
    (repo / "words").mkdir()
    save_tokenizer(repo / "words")
    (repo / "README.md").write_text("---\nlicense: mit\n---\n")
    (repo / "runs/step=5/README.md").write_text("---\ntags: [trainer]\n---\n")
    (repo / "LICENSE").write_text("The terms.")
    commit = hub.publish("org/all", repo)

    model, adapter = "org/all/runs/step=5", ["--adapter", "org/all/lora/"]
    options = ["--tokenizer", "org/all/words", "--output", shards, "--push", "org/shards"]
    cli("split", "--model", model, "--tp", 2, *adapter, *options, env=env)
    expected = shardprep.split(tiny("llama"), 2, tmp_path / "expected", adapter=repo / "lora")
    assert rank_files(shards) == rank_files(expected)
    assert (shards / "tokenizer.json").is_file() and (shards / "LICENSE").is_file()
    source = json.loads((shards / "shardprep.json").read_text())["source"]
    assert source == {"name": model, "commit": commit}
    metadata, body = hub.card_of("org/shards")
    assert (metadata["base_model"], metadata["base_model_relation"]) == ("org/all", "finetune")
    assert metadata["license"] == "mit" and f"`{model}` at commit" in body

    files = hub.repos["org/all"].files()  # the comparison is with the commit that was split
    hub.repos["org/all"].commit(files | {"runs/step=5/model.safetensors": b"moved on"})
    cli("verify", shards, "--source", model, *adapter, env=env)


def test_shards_in_a_subfolder_on_a_branch(hub, tiny, tmp_path):
    source, env = shutil.copytree(tiny("llama"), tmp_path / "source"), hub.environment(tmp_path)
    save_tokenizer(source)
    shards = shardprep.split(source, 2, tmp_path / "repo/tp2")
    (tmp_path / "repo/LICENSE").write_text("Not among the shards' files.")
    hub.publish("org/shards", tiny("opt"))
    hub.publish("org/shards", tmp_path / "repo", branch="v2")

    where = ["org/shards/tp2", "--revision", "v2"]
    cli("verify", *where, env=env)
    cli("merge", *where, "--output", tmp_path / "merged", env=env)
    expected = shardprep.merge(shards, tmp_path / "expected")
    assert folder_bytes(tmp_path / "merged") == folder_bytes(expected)


def test_a_wrong_subfolder_is_answered_with_the_right_ones(hub, tmp_path):
    shutil.copytree(RELEASED / "source", tmp_path / "repo/source")
    hub.publish("org/all", tmp_path / "repo")
    commands = {
        "mistyped": ["plan", "--model", "org/all/sauce"],
        "left out": ["plan", "--model", "org/all"],
        "no repo": ["plan", "--model", "runs/first/checkpoint-5"],
        "push": ["push", RELEASED / "format-1", "org/all/tp3"],
    }
    said = {name: error_of(r) for name, r in hub.run_all(commands, tmp_path, status=1).items()}
    assert "has no folder sauce" in said["mistyped"] and "--branch" in said["push"]
    assert "org/all/source?" in said["mistyped"] and "org/all/source?" in said["left out"]
    assert "runs/first/checkpoint-5 is neither a folder here nor" in said["no repo"]
    cli("plan", "--model", "org/all/source", env=hub.environment(tmp_path / "home"))


def test_a_missing_folder_inside_a_local_one_is_not_sought_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/first").mkdir(parents=True)
    for location in ("runs/first/checkpoint-5", "org/name/../other"):
        with pytest.raises(shardprep.ShardprepError, match="does not exist"):
            shardprep.plan(location)


def test_a_short_name_tells_subfolders_of_different_repos_apart():
    names = ["folder", "org/name", "org/name/runs/step-5"]
    assert [Origin(name).short_name for name in names] == ["folder", "name", "name-runs-step-5"]
