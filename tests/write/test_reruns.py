"""Running a command again never keeps bytes that the source no longer proves."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

import shardprep
from support.disk import flip
from support.models import folder_bytes, rank_files
from support.processes import TESTS

PART = "rank-01/part-00000.safetensors"
RELEASED = TESTS / "released"


def reshard(shards, output):
    return shardprep.split(shards, 2, output)


@pytest.mark.parametrize("command", [reshard, shardprep.merge])
def test_a_repaired_part_leaves_no_damage_behind(command, larger, tmp_path):
    shards = shutil.copytree(larger[1], tmp_path / "shards")
    flip(shards / PART, 100_000)  # early in a tensor of several blocks
    with pytest.raises(shardprep.ShardprepError, match="fail their checksum"):
        command(shards, tmp_path / "out")
    flip(shards / PART, 100_000)
    assert folder_bytes(command(shards, tmp_path / "out")) == folder_bytes(
        command(larger[1], tmp_path / "clean")
    )


def test_a_checkpoint_repaired_between_two_attempts(disk, larger, tmp_path):
    source = shutil.copytree(larger[0], tmp_path / "source")
    flip(source / "model.safetensors", 1_000_000)
    disk.interrupt(shardprep.split, source, 3, tmp_path / "out")
    flip(source / "model.safetensors", 1_000_000)
    assert rank_files(shardprep.split(source, 3, tmp_path / "out")) == rank_files(larger[1])


def test_unfinished_output_that_was_damaged_is_written_again(disk, larger, tmp_path):
    disk.interrupt(shardprep.merge, larger[1], tmp_path / "out", room=100e6)
    flip(next((tmp_path / "out").glob("model-*")), 100_000)
    resumed = folder_bytes(shardprep.merge(larger[1], tmp_path / "out"))
    assert 0 < disk.written < 100e6
    assert resumed == folder_bytes(shardprep.merge(larger[1], tmp_path / "clean"))


@pytest.mark.parametrize("difference", ["every weight", "one bit"])
def test_two_checkpoints_with_equal_names_sizes_and_times(difference, tiny, tmp_path):
    first = shutil.copytree(tiny("llama"), tmp_path / "a/model")
    second = shutil.copytree(tiny("llama", seed=int(difference != "one bit")), tmp_path / "b/model")
    flip(second / "model.safetensors", 1_000_000)
    for path in tmp_path.glob("*/model/*"):
        os.utime(path, (0, 0))
    shardprep.split(first, 2, tmp_path / "out")
    with pytest.raises(shardprep.ShardprepError, match=r"changed source.*--force"):
        shardprep.split(second, 2, tmp_path / "out")
    shardprep.verify(shardprep.split(second, 2, tmp_path / "out", force=True), source=second)


@pytest.mark.parametrize(
    ("name", "options"),
    [("format-1", {"max_part_size": "5kB"}), ("format-1-int8", {"quantize": "int8"})],
)
def test_a_finished_split_of_an_earlier_release(name, options, tmp_path, capsys):
    output = shutil.copytree(RELEASED / name, tmp_path / "out")
    shardprep.split(RELEASED / "source", 3, output, **options)
    assert "already holds these shards" in capsys.readouterr().err
    assert folder_bytes(output) == folder_bytes(RELEASED / name)


def test_the_upgrade_is_named_where_this_release_writes_other_files(tmp_path):
    released = RELEASED / "format-2/vllm"
    output, source = shutil.copytree(released, tmp_path / "out"), tmp_path / "source"
    shardprep.merge(released, source)
    with pytest.raises(shardprep.ShardprepError, match=r"an earlier release.*--force"):
        shardprep.split(source, 2, output, layout="vllm")
    shardprep.split(source, 2, output, layout="vllm", force=True)
    assert (output / "vllm.yaml").read_text() != (released / "vllm.yaml").read_text()


def test_a_finished_split_whose_source_has_moved(tiny, tmp_path, capsys):
    shardprep.split(tiny("llama"), 2, tmp_path / "out")
    moved = shutil.copytree(tiny("llama"), tmp_path / "moved", copy_function=shutil.copy)
    shardprep.split(moved, 2, tmp_path / "out")
    assert "already holds these shards" in capsys.readouterr().err


def test_a_finished_split_is_read_again_only_once_touched(tiny, tmp_path, capsys):
    try:
        os.setxattr(tmp_path, "user.probe", b"")
    except OSError:
        pytest.skip("this file system has no extended attributes")
    for _ in range(2):
        shardprep.split(tiny("llama"), 2, tmp_path)
    assert "Comparing" not in capsys.readouterr().err
    flip(tmp_path / PART, 500_000)
    with pytest.raises(shardprep.ShardprepError, match=r"missing or changed.*--force"):
        shardprep.split(tiny("llama"), 2, tmp_path)


def test_a_finished_split_on_a_read_only_mount(tiny, tiny_shards, tmp_path, monkeypatch):
    def read_only(*args, **options):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    output = shutil.copytree(tiny_shards("llama", 2), tmp_path / "out")
    for owner, name in [(os, "unlink"), (os, "setxattr"), (os, "pwrite"), (Path, "write_bytes")]:
        monkeypatch.setattr(owner, name, read_only)
    assert shardprep.split(tiny("llama"), 2, output) == output


def test_unfinished_work_of_another_release(disk, tiny, tiny_shards, tmp_path):
    disk.interrupt(shardprep.split, tiny("llama"), 2, tmp_path, room=1e6)
    first, _, rest = (tmp_path / "shardprep.journal").read_bytes().partition(b"\n")
    claim = json.dumps(json.loads(first) | {"release": "0.0.1"})
    (tmp_path / "shardprep.journal").write_bytes(claim.encode() + b"\n" + rest)
    with pytest.raises(shardprep.ShardprepError, match=r"another release.*--force"):
        shardprep.split(tiny("llama"), 2, tmp_path)
    shardprep.split(tiny("llama"), 2, tmp_path, force=True)
    assert folder_bytes(tmp_path) == folder_bytes(tiny_shards("llama", 2))


@pytest.mark.parametrize("record", ["shardprep.json", "shardprep.journal"])
def test_force_replaces_a_folder_whose_record_is_damaged(record, tiny, tiny_shards, tmp_path):
    output = shutil.copytree(tiny_shards("opt", 3), tmp_path / "out")
    os.truncate((output / "shardprep.json").rename(output / record), 100)
    (output / "notes.txt").write_text("mine")
    with pytest.raises(shardprep.ShardprepError, match=r"is damaged.*--force"):
        shardprep.split(tiny("llama"), 2, output)
    shardprep.split(tiny("llama"), 2, output, force=True)
    assert folder_bytes(output) == folder_bytes(tiny_shards("llama", 2)) | {"notes.txt": b"mine"}


def test_hidden_files_do_not_make_a_folder_occupied(tiny, tmp_path):
    (tmp_path / ".gitkeep").touch()
    shardprep.verify(shardprep.split(tiny("llama"), 2, tmp_path))
    assert (tmp_path / ".gitkeep").exists()
