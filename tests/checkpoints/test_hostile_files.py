"""No file can run code, reach outside its folder, or exhaust time or memory."""

import io
import json
import os
import pickle
import resource
import shutil
import tracemalloc
import zipfile
from contextlib import suppress

import pytest
import torch

import shardprep
from shardprep.base import limits
from shardprep.shards.manifest import seal
from support.fuzzing import READERS, fuzz
from support.models import read_tensors, write_checkpoint
from support.processes import cli


@pytest.fixture
def source(tiny, tmp_path):
    return write_checkpoint(tmp_path / "source", tiny("llama"), None)


def refusal(source):
    tracemalloc.start()
    try:
        with pytest.raises(shardprep.ShardprepError) as error:
            shardprep.split(source, 2, source.with_name("out"))
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
    return str(error.value)


def zipped(pickled):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", pickled)
    return buffer.getvalue()


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.slow
def test_fuzzed(reader, tmp_path):
    outcomes = fuzz(reader, tmp_path, range(600 if reader == "manifest" else 3000))
    assert outcomes["accepted"] > 10 and outcomes["refused"] > 100


@pytest.mark.parametrize("form", ["zip", "legacy", "bare pickle"])
def test_a_pickle_that_runs_a_command(form, source, tmp_path):
    class Command:
        def __reduce__(self):
            return os.system, (f"touch {tmp_path / 'ran'}",)

    path = source / "pytorch_model.bin"
    if form == "bare pickle":
        path.write_bytes(pickle.dumps(Command()))
    else:
        torch.save({"x": Command()}, path, _use_new_zipfile_serialization=form == "zip")
    stderr = cli("split", "--model", source, "--tp", 2, cwd=tmp_path, status=1).stderr
    assert "asks to run posix.system" in stderr and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "pickled",
    [
        pytest.param(b"\x80\x02Nr\xff\xff\xff\x7f.", id="a huge memo index"),
        pytest.param(b"\x80\x04\x8e" + (2**40).to_bytes(8, "little"), id="a huge length"),
        pytest.param(b"\x80\x02})" + b"\x85" * 300_000 + b"Ns.", id="a deeply nested key"),
        pytest.param(b"\x80\x02})" + b"q\x00h\x00\x86" * 90 + b"Ns.", id="an exponential key"),
    ],
)
@pytest.mark.parametrize("wrap", [zipped, bytes])
def test_pickle_bombs(pickled, wrap, source):
    (source / "pytorch_model.bin").write_bytes(wrap(pickled))
    assert refusal(source)


def test_size_limits(source):
    path = source / "pytorch_model.bin"
    path.write_bytes(zipped(bytes(limits.PICKLE_BYTES + 1)))
    assert "pickle's size is over the limit" in refusal(source)
    path = source / "model.safetensors"
    path.write_bytes((2 * 10**9).to_bytes(8, "little") + b"{")
    os.truncate(path, 3 * 10**9)
    assert "header's size is over the limit" in refusal(source)
    os.truncate(source / "config.json", 10**9)
    assert "config.json is refused" in refusal(source)


def test_count_limits(source, tiny, monkeypatch):
    monkeypatch.setattr(limits, "TENSORS", 1000)
    monkeypatch.setattr(limits, "PICKLE_STEPS", 1000)
    (source / "pytorch_model.bin").write_bytes(zipped(b"\x80\x02" + b"]" * 1001))
    assert "in steps is over the limit" in refusal(source)
    write_checkpoint(source, source, {str(index): torch.ones(1) for index in range(1001)})
    assert "count of tensors is over the limit" in refusal(source)
    write_checkpoint(source, source, None, num_hidden_layers=2 * 10**9)
    assert "more than 1,000 tensors" in refusal(source)


def test_a_huge_index_in_little_memory(source):
    with (source / "model.safetensors.index.json").open("wb") as index:
        index.writelines([b'{"weight_map": [', b"{}," * 40_000_000, b"0]}"])

    def capped():
        resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)

    stderr = cli("plan", "--model", source, status=1, preexec_fn=capped).stderr
    (source / "model.safetensors.index.json").unlink()
    assert "more than 1,000,000 values" in stderr


@pytest.mark.parametrize("name", ["../outside/model.safetensors", "{}/outside/model.safetensors"])
def test_names_stay_inside_the_folder(name, source, tiny, tmp_path):
    shutil.copytree(tiny("llama"), tmp_path / "outside")
    name = name.format(tmp_path)
    write_checkpoint(source, tiny("llama"), None, transformers_weights=name)
    assert "has no weights" in refusal(source)
    write_checkpoint(source, tiny("llama"), None)
    index = {"weight_map": dict.fromkeys(read_tensors(tiny("llama")), name)}
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "outside its folder" in refusal(source)


@pytest.mark.parametrize("name", ["../victim", "additional_chat_templates/../../victim.jinja"])
def test_a_manifest_or_journal_cannot_aim_force_elsewhere(name, tiny, tiny_shards, tmp_path):
    shards = shutil.copytree(tiny_shards("llama", 2), tmp_path / "shards")
    (shards / "additional_chat_templates").mkdir()
    (victim := shards / name).write_text("keep")
    fields = json.loads((shards / "shardprep.json").read_text())
    fields["files"][name] = [4, fields.pop("checksum")]
    (shards / "shardprep.json").write_bytes(seal(json.dumps(fields).encode()[:-1] + b","))
    with pytest.raises(shardprep.ShardprepError, match="breaks the format"):
        shardprep.verify(shards)
    with suppress(shardprep.ShardprepError):
        shardprep.split(tiny("opt"), 2, shards, force=True)
    (shards / "shardprep.json").unlink()
    (shards / "shardprep.journal").write_text(json.dumps({"recipe": "", "files": [name]}))
    with suppress(shardprep.ShardprepError):
        shardprep.split(tiny("opt"), 2, shards, force=True)
    assert victim.read_text() == "keep"


def test_names_cannot_drive_the_terminal(source, tiny):
    write_checkpoint(source, source, read_tensors(tiny("llama")) | {"\x1b[2Jx": torch.ones(1)})
    assert "\\x1b[2Jx" in refusal(source)
