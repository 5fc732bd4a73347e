"""The small files beside the weights: all that matter are carried, and none that is damaged."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import shardprep
from support.disk import flip
from support.models import folder_bytes, save_tokenizer


@pytest.fixture
def source(tiny, tmp_path):
    save_tokenizer(folder := shutil.copytree(tiny("llama"), tmp_path / "source"), "{{ messages }}")
    return folder


@pytest.fixture
def shards(source, tmp_path):
    return shardprep.split(source, 2, tmp_path / "shards")


@pytest.fixture(params=["reshard", "merge"])
def convert(request, tmp_path):
    if request.param == "merge":
        return lambda shards: shardprep.merge(shards, tmp_path / "out")
    return lambda shards: shardprep.split(shards, 3, tmp_path / "out")


DAMAGE = {
    "changed": lambda path: flip(path, 5),
    "empty": lambda path: path.write_bytes(b""),
    "missing": lambda path: path.unlink(),
}


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_tokenizer_file_is_refused(damage, name, convert, source, shards, tmp_path):
    DAMAGE[damage](shards / name)
    with pytest.raises(shardprep.ShardprepError, match=f"{name}.*again.*--tokenizer"):
        convert(shards)
    with pytest.raises(shardprep.ShardprepError, match="tokenizer"):
        shardprep.split(source, 2, tmp_path / "out", tokenizer=shards)
    assert not (tmp_path / "out").exists()
    cured = shardprep.split(shards, 2, tmp_path / "cured", tokenizer=source)
    assert (cured / name).read_bytes() == (source / name).read_bytes()


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_an_edit_of_the_settings_is_carried_over(name, convert, shards, capsys):
    edited = json.loads((shards / name).read_text()) | {"eos_token_id": 7}
    (shards / name).write_text(json.dumps(edited))
    assert json.loads((convert(shards) / name).read_text())["eos_token_id"] == 7
    assert f"{name} was changed" in capsys.readouterr().err


@pytest.mark.parametrize("damage", ["empty", "missing"])
def test_lost_generation_settings_are_refused(damage, convert, shards):
    DAMAGE[damage](shards / "generation_config.json")
    with pytest.raises(shardprep.ShardprepError, match=r"generation_config\.json"):
        convert(shards)


def test_a_file_added_after_the_split_is_left_out(convert, shards, capsys):
    (shards / "special_tokens_map.json").write_text("{}")
    assert not (convert(shards) / "special_tokens_map.json").exists()
    assert "special_tokens_map.json" in capsys.readouterr().err


def test_a_sentence_transformers_pipeline_is_carried(source, tmp_path):
    folders = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Norm": "Normalize"}
    modules = [{"path": p, "type": f"sentence_transformers.models.{t}"} for p, t in folders.items()]
    texts = {
        "modules.json": json.dumps(modules),
        "config_sentence_transformers.json": '{"prompts": {"query": "w5 "}}',
        "sentence_bert_config.json": '{"max_seq_length": 64}',
        "1_Pooling/config.json": '{"pooling_mode_lasttoken": true}',
        "2_Dense/config.json": '{"in_features": 128, "out_features": 8}',
    }
    for name, text in (texts | {"2_Dense/code.py": "", "onnx/config.json": "{}"}).items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(text)
    save_file({"linear.weight": torch.randn(8, 128)}, source / "2_Dense/model.safetensors")
    wanted = {name: (source / name).read_bytes() for name in [*texts, "2_Dense/model.safetensors"]}

    shards = shardprep.split(source, 2, tmp_path / "shards")
    shardprep.verify(shards, source=source)
    merged = shardprep.merge(shardprep.split(shards, 3, tmp_path / "again"), tmp_path / "merged")
    assert wanted.items() <= folder_bytes(merged).items()
    assert not (merged / "onnx").exists() and not (merged / "2_Dense/code.py").exists()


def test_a_tiktoken_vocabulary_is_carried(tiny, tmp_path):
    source = shutil.copytree(tiny("llama"), tmp_path / "source")
    (source / "tiktoken.model").write_text("IQ== 0\n")
    shards = shardprep.split(source, 2, tmp_path / "shards")
    assert (
        shardprep.merge(shards, tmp_path / "merged") / "tiktoken.model"
    ).read_text() == "IQ== 0\n"
