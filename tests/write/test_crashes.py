"""Interrupted splits resume, and nothing that shardprep did not write is harmed."""

import os
import random
import shutil
import signal
import time
from types import SimpleNamespace

import pytest

import shardprep
from shardprep.write import part
from support.models import folder_bytes, rank_files
from support.processes import SHARDPREP, cli, finish, start
from support.ranks import outputs_of

KILLS = int(os.environ.get("SHARDPREP_TEST_KILLS", 6))

# The real command, journalling often enough for a small model, and with a slow disk.
SLOW_SPLIT = """
import os, time
from shardprep import cli
from shardprep.write import part
part.FLUSH_EVERY, write = 2**21, os.pwrite
os.pwrite = lambda *args: (time.sleep(0.01), write(*args))[1]
cli.main()
"""


def start_slow_split(source, output):
    options = ["split", "--model", source, "--tp", 3, "--output", output]
    process = start([SHARDPREP[0], "-c", SLOW_SPLIT, *options])
    while not output.exists() and process.poll() is None:
        time.sleep(0.002)
    return process


@pytest.mark.parametrize("seed", range(KILLS))
@pytest.mark.slow
def test_killed_at_a_random_point(seed, larger, tmp_path):
    output, chance = tmp_path / "shards", random.Random(seed)
    for _ in range(1 + seed % 2):
        process = start_slow_split(larger[0], output)
        time.sleep(chance.uniform(0, 0.4))
        process.kill()
        process.communicate()
    if not (output / "shardprep.json").exists():
        with pytest.raises(shardprep.ShardprepError, match=r"has no shardprep\.json"):
            shardprep.verify(output)
    assert folder_bytes(shardprep.split(larger[0], 3, output)) == folder_bytes(larger[1])
    shutil.rmtree(output)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_by_a_signal(number, larger, tmp_path):
    process = start_slow_split(larger[0], tmp_path / "shards")
    time.sleep(0.1)
    process.send_signal(number)
    stderr = finish(process, status=130).stderr
    assert "Run the same command again" in stderr and "Traceback" not in stderr
    assert folder_bytes(shardprep.split(larger[0], 3, tmp_path / "shards")) == folder_bytes(
        larger[1]
    )


@pytest.mark.parametrize("force", [False, True])
def test_a_full_disk_keeps_the_work_done(force, disk, larger, tmp_path, ranks):
    disk.interrupt(shardprep.split, larger[0], 3, tmp_path, force=force)
    assert "unfinished" in ranks(3).refusal(outputs_of, "load", tmp_path)
    with pytest.raises(shardprep.ShardprepError, match="unfinished"):
        shardprep.split(tmp_path, 2, tmp_path.with_name("resharded"))
    shardprep.split(larger[0], 3, tmp_path, force=force)
    assert folder_bytes(tmp_path) == folder_bytes(larger[1]) and disk.written < 60e6


@pytest.mark.parametrize("room", [3e6, 11e6, 29e6])
@pytest.mark.parametrize("options", [{"dtype": "float16"}, {"quantize": "int8"}, {}])
def test_views_resume_inside_a_tensor(options, room, disk, larger, tmp_path):
    source = larger[0] if options else larger[1]  # a reshard
    disk.interrupt(shardprep.split, source, 2, tmp_path / "resumed", room=room, **options)
    resumed = shardprep.split(source, 2, tmp_path / "resumed", **options)
    assert folder_bytes(resumed) == folder_bytes(
        shardprep.split(source, 2, tmp_path / "whole", **options)
    )


def test_a_merge_resumes(disk, larger, tmp_path):
    disk.interrupt(shardprep.merge, larger[1], tmp_path / "resumed")
    assert not list(tmp_path.rglob("*.json"))
    resumed = shardprep.merge(larger[1], tmp_path / "resumed")
    assert folder_bytes(resumed) == folder_bytes(shardprep.merge(larger[1], tmp_path / "whole"))


def test_writers_wait_for_a_slow_disk(disk, larger, tmp_path, monkeypatch):
    """So the work that a power cut can lose is bounded."""
    at_risk, flushed = [], [0]

    def slow_sync(descriptor):
        before = disk.written
        time.sleep(0.02)
        at_risk.append(disk.written - flushed[-1])
        flushed.append(before)

    monkeypatch.setattr(os, "fsync", slow_sync)
    monkeypatch.setattr(part, "FLUSH_EVERY", 10**6)
    monkeypatch.setattr(part, "MOST_AT_RISK", 5 * 10**6)
    monkeypatch.setenv("SHARDPREP_THREADS", "1")
    shardprep.split(larger[0], 3, tmp_path)
    assert max(at_risk) < 10e6


def test_data_is_synced_before_the_manifest_appears(tiny, tmp_path, monkeypatch):
    unsynced, write, sync = set(), os.pwrite, os.fsync

    def noting_write(descriptor, *args):
        assert not (tmp_path / "shardprep.json").exists()
        unsynced.add(os.fstat(descriptor).st_ino)
        return write(descriptor, *args)

    def noting_sync(descriptor):
        assert not (unsynced and (tmp_path / "shardprep.json").exists())
        unsynced.discard(os.fstat(descriptor).st_ino)
        sync(descriptor)

    monkeypatch.setattr(os, "pwrite", noting_write)
    monkeypatch.setattr(os, "fsync", noting_sync)
    shardprep.split(tiny("llama"), 2, tmp_path)
    assert not unsynced


@pytest.mark.parametrize("damage", ["torn journal", "lost part"])
def test_a_damaged_attempt_still_resumes_right(damage, disk, larger, tmp_path):
    disk.interrupt(shardprep.split, larger[0], 3, tmp_path)
    if damage == "torn journal":
        journal = tmp_path / "shardprep.journal.00000"
        os.truncate(journal, journal.stat().st_size - 11)
    else:
        (tmp_path / "rank-01/part-00000.safetensors").unlink()
    assert folder_bytes(shardprep.split(larger[0], 3, tmp_path)) == folder_bytes(larger[1])


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("change", ["source", "options"])
def test_a_changed_source_or_options(change, finished, disk, tiny, tiny_shards, tmp_path):
    source, output = shutil.copytree(tiny("llama", seed=1), tmp_path / "source"), tmp_path / "out"
    if finished:
        shardprep.split(source, 3, output)
    else:
        disk.interrupt(shardprep.split, source, 3, output, room=1e6)
    (output / "notes.txt").write_text("mine")
    before, tp = folder_bytes(output), 3 if change == "source" else 2
    if change == "source":
        shutil.copy(tiny("llama") / "model.safetensors", source)
    with pytest.raises(
        shardprep.ShardprepError, match=r"changed source, or other options.*--force"
    ):
        shardprep.split(source, tp, output)
    assert folder_bytes(output) == before
    shardprep.split(source, tp, output, force=True)
    assert rank_files(output) == rank_files(shardprep.split(source, tp, tmp_path / "fresh"))
    assert (output / "notes.txt").read_text() == "mine"


def test_a_source_that_changes_during_the_split(tiny, tmp_path, monkeypatch):
    source, write = shutil.copytree(tiny("llama"), tmp_path / "source"), os.pwrite
    monkeypatch.setattr(
        os, "pwrite", lambda *a: os.utime(source / "model.safetensors") or write(*a)
    )
    with pytest.raises(shardprep.ShardprepError, match="changed while"):
        shardprep.split(source, 2, tmp_path / "out")
    assert not (tmp_path / "out/shardprep.json").exists()


def test_run_again_on_a_finished_folder(tiny, tmp_path):
    command = ["split", "--model", tiny("llama"), "--tp", 2, "--output", tmp_path]
    first, part = cli(*command), tmp_path / "rank-00/part-00000.safetensors"
    written = part.stat().st_mtime_ns
    again = cli(*command)
    assert "already holds these shards" in again.stderr and again.stdout == first.stdout
    assert part.stat().st_mtime_ns == written
    part.unlink()
    assert "--force" in cli(*command, status=1).stderr


def test_two_splits_into_one_folder(larger, tmp_path):
    process = start_slow_split(larger[0], tmp_path / "out")
    while not (tmp_path / "out/shardprep.journal").exists():
        time.sleep(0.002)
    process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(shardprep.ShardprepError, match="Another shardprep is writing"):
            shardprep.split(larger[0], 2, tmp_path / "out", force=True)
    finally:
        process.send_signal(signal.SIGCONT)
    finish(process)
    assert folder_bytes(tmp_path / "out") == folder_bytes(larger[1])


@pytest.mark.parametrize("force", [False, True])
def test_other_content_and_the_source_are_never_touched(force, tiny, tiny_shards, tmp_path):
    source = shutil.copytree(tiny("llama"), tmp_path / "models/source")
    shards = shutil.copytree(tiny_shards("llama", 2), tmp_path / "shards")
    other = shutil.copytree(tiny("opt"), tmp_path / "other")
    (tmp_path / "link").symlink_to(source)
    before = folder_bytes(tmp_path)
    for model, output, words in [
        (source, source, "the source"),
        (source, tmp_path / "link", "the source"),
        (source, source.parent, "the source"),
        (shards, shards, "the source"),
        (source, other, "no record of writing"),
        (source, other / "config.json", "is a file"),
    ]:
        with pytest.raises(shardprep.ShardprepError, match=words):
            shardprep.split(model, 3, output, force=force)
    with pytest.raises(shardprep.ShardprepError, match="the source"):
        shardprep.merge(shards, shards, force=force)
    assert folder_bytes(tmp_path) == before


def test_free_space_is_checked_first(larger, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=50 * 10**6))
    with pytest.raises(shardprep.ShardprepError, match=r"needs 10\d\.\d MB more.*50.0 MB free"):
        shardprep.split(larger[0], 3, tmp_path / "out")
    assert not (tmp_path / "out").exists()
