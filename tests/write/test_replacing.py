"""`--force` keeps the old shards loadable until the new ones are whole."""

import errno
import os
import random
import shutil
import signal
import threading
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest

import shardprep
from support.comparing import assert_matches
from support.disk import flip
from support.models import folder_bytes, rank_files
from support.processes import SHARDPREP, cli, finish, run, start
from support.replacing import MINE, RELEASED, SOURCE, assert_no_mix

KILLS = int(os.environ.get("SHARDPREP_TEST_KILLS", 6))
NEXT = "shardprep.next"


@pytest.fixture(autouse=True)
def no_syncing(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # no power is cut here


def with_my_files(folder):
    for name, data in MINE.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def no_links(*_):
    raise OSError(errno.EPERM, os.strerror(errno.EPERM))


@contextmanager
def every_step(folder, copies):
    """Yields a list of what a kill would have left, before each change to a name in the folder."""
    moments, lock, last = [], threading.Lock(), [None]

    def noting(change, *args, **options):
        with lock:
            if (names := sorted(folder.rglob("*"))) != last[0]:
                last[0] = names
                moments.append(copies / f"moment-{len(moments)}")
                run(["cp", "-a", folder, moments[-1]])  # which keeps hard links
            return change(*args, **options)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("link", "unlink", "replace", "rmdir"):
            patch.setattr(os, name, partial(noting, getattr(os, name)))
        yield moments


def caught_midway(source, tp, folder, monkeypatch):
    """The old files are gone, and no new one is at the top yet."""
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "link", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        shardprep.split(source, tp, folder, force=True)
    assert not (folder / "shardprep.json").exists()
    return folder


def released(name):
    return lambda folder, tiny: shutil.copytree(RELEASED / name, folder)


def for_vllm(folder, tiny):
    return shardprep.split(tiny("llama", seed=1), 2, folder, layout="vllm")


CASES = {
    "another tp": (released("format-2/awq"), lambda tiny: partial(shardprep.split, SOURCE, 1)),
    "no hard links": (released("format-1-int8"), lambda tiny: partial(shardprep.split, SOURCE, 2)),
    "the same names for vLLM": (
        for_vllm,
        lambda tiny: partial(shardprep.split, tiny("llama"), 2, layout="vllm"),
    ),
    "a merge": (for_vllm, lambda tiny: partial(shardprep.merge, RELEASED / "format-1")),
}


@pytest.mark.parametrize("case", CASES)
def test_stopped_at_every_step(case, tiny, tmp_path, monkeypatch):
    folder, command = with_my_files(CASES[case][0](tmp_path / "out", tiny)), CASES[case][1](tiny)
    fresh = with_my_files(command(tmp_path / "fresh"))
    old, new, seen = folder_bytes(folder), folder_bytes(fresh), Counter()
    if case == "no hard links":
        monkeypatch.setattr(os, "link", no_links)
    with every_step(folder, tmp_path) as moments:
        command(folder, force=True)
    assert folder_bytes(folder) == new and not (folder / NEXT).exists()
    for moment in moments:
        assert_no_mix(files := folder_bytes(moment), old, new)
        is_old = files.get("shardprep.json") == old["shardprep.json"]
        seen["old" if is_old else "whole" if new.items() <= files.items() else "midway"] += 1
        if is_old or case != "a merge":
            shardprep.verify(moment)
        if files != new:  # a finished merge is never replaced
            command(moment, force=True)
            assert folder_bytes(moment) == new and not (moment / NEXT).exists()
    assert len(seen) == 3 and min(seen.values()) > 3, seen


def test_another_command_takes_over_at_every_step(tmp_path):
    folder = with_my_files(shutil.copytree(RELEASED / "format-1-int8", tmp_path / "out"))
    with every_step(folder, tmp_path) as moments:
        shardprep.split(SOURCE, 2, folder, force=True)
    third = folder_bytes(with_my_files(shardprep.split(SOURCE, 1, tmp_path / "third")))
    for moment in moments:
        with pytest.raises(shardprep.ShardprepError, match="Add --force"):
            shardprep.split(SOURCE, 1, moment)
        shardprep.verify(moment)
        assert folder_bytes(shardprep.split(SOURCE, 1, moment, force=True)) == third


# Runs the real command for each line that it is sent, in a child that the test may kill. The disk
# is slow, so that the switch takes about as long as the writing.
FORCING = """
import os, sys, time
import shardprep.commands.split
from shardprep import cli
def slow(change):
    return lambda *args: (time.sleep(0.004), change(*args))[1]
os.link, os.unlink, os.replace, os.pwrite = map(slow, (os.link, os.unlink, os.replace, os.pwrite))
for line in sys.stdin:
    if not (child := os.fork()):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os.dup2(1, 2)
        sys.argv[1:] = line.strip().split("\\t")
        cli.main()
        os._exit(0)
    print(child, flush=True)
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)  # its id stays taken
    print("ended", flush=True)
"""


def test_force_killed_at_a_random_moment(tiny, tiny_shards, tmp_path):
    old, new = tiny("llama", seed=1), tiny("llama")
    before, expected = shardprep.split(old, 3, tmp_path / "old"), tiny_shards("llama", 2)
    server, chance, seen = start([SHARDPREP[0], "-c", FORCING], stdin=-1), random.Random(0), []

    def force(folder, seconds):
        shutil.copytree(before, folder)
        options = ["split", "--model", new, "--tp", 2, "--output", folder, "--force"]
        print(*options, sep="\t", file=server.stdin, flush=True)
        child, limit = int(server.stdout.readline()), time.monotonic() + 120
        while not (folder / NEXT).exists():
            assert time.monotonic() < limit
            time.sleep(0.001)
        began = time.monotonic()
        while time.monotonic() < began + seconds and (folder / NEXT).exists():
            time.sleep(0.001)
        os.kill(child, signal.SIGKILL)
        took = time.monotonic() - began
        server.stdout.readline()
        return took

    try:
        whole = force(tmp_path / "timed", 120)
        for number in range(KILLS):
            force(folder := tmp_path / str(number), chance.uniform(0, whole))
            is_old = shardprep.info(folder)["tp"] == 3
            shardprep.verify(folder, source=old if is_old else new)
            is_midway = not (folder / "shardprep.json").exists()
            seen.append("old" if is_old else "midway" if is_midway else "new")
            shardprep.split(new, 2, folder, force=True)
            assert folder_bytes(folder) == folder_bytes(expected)
            shutil.rmtree(folder)
    finally:
        finish(server)
    print(Counter(seen))


@pytest.mark.parametrize("force", [False, True])
def test_a_full_disk_keeps_the_old_shards_and_the_new_work(force, disk, larger, tmp_path):
    folder = shutil.copytree(RELEASED / "format-1", tmp_path / "out")
    disk.interrupt(shardprep.split, larger[0], 3, folder, force=True)
    shardprep.verify(folder, source=SOURCE)
    shardprep.split(larger[0], 3, folder, force=force)
    assert folder_bytes(folder) == folder_bytes(larger[1]) and disk.written < 60e6


def test_a_bad_source_keeps_the_old_shards(tiny_shards, tmp_path, capsys):
    source = shutil.copytree(tiny_shards("llama", 2), tmp_path / "source")
    flip(source / "rank-01/part-00000.safetensors", 500_000)
    folder = shardprep.split(SOURCE, 3, tmp_path / "out")
    with pytest.raises(shardprep.ShardprepError, match="checksum"):
        shardprep.split(source, 3, folder, force=True)
    shardprep.verify(folder, source=SOURCE)
    shardprep.split(SOURCE, 3, folder)
    assert f"{NEXT} holds the unfinished work of a --force" in capsys.readouterr().err


def test_new_files_that_were_damaged_never_replace_the_old(tmp_path):
    folder = shutil.copytree(RELEASED / "format-1", tmp_path / "out")
    with every_step(folder, tmp_path) as moments:
        shardprep.split(SOURCE, 1, folder, force=True)
    whole = [moment for moment in moments if (moment / NEXT / "shardprep.json").exists()]
    assert len(whole) > 10
    for moment in whole[::3]:
        flip(part := moment / NEXT / "rank-00/part-00000.safetensors", part.stat().st_size - 999)
        shardprep.split(SOURCE, 1, moment, force=True)
        assert folder_bytes(moment) == folder_bytes(folder)


@pytest.mark.parametrize("links", [True, False])
def test_with_no_room_for_both_nothing_is_touched(links, larger, tmp_path, monkeypatch):
    """With no links, the new files are there twice for a while, and the old ones are gone."""
    folder = shutil.copytree(larger[1] if links else RELEASED / "format-1", tmp_path / "out")
    before = folder_bytes(folder)

    def usage(path):
        return SimpleNamespace(free=150 * 10**6 - sum(f.stat().st_size for f in path.rglob("*")))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    with monkeypatch.context() as patch:
        if not links:
            patch.setattr(os, "link", no_links)
        with pytest.raises(shardprep.ShardprepError, match=r"needs \d0\d\.\d MB.*old shards stay"):
            shardprep.split(larger[0], 2, folder, force=True)
    assert folder_bytes(folder) == before and not list(folder.glob("shardprep.*[pt]"))
    for part in folder.glob("rank-*/*"):  # as the message suggests
        part.unlink()
    shardprep.verify(shardprep.split(larger[0], 2, folder, force=True))


def test_a_folder_caught_midway_is_read_as_the_new_split(
    tiny, tiny_shards, ranks, hub, tmp_path, monkeypatch
):
    folder = shutil.copytree(RELEASED / "format-1", tmp_path / "out")
    caught_midway(tiny("llama"), 2, folder, monkeypatch)
    resharded = shardprep.split(folder, 3, tmp_path / "resharded")
    assert rank_files(resharded) == rank_files(tiny_shards("llama", 3))
    with pytest.raises(shardprep.ShardprepError, match="the source"):
        shardprep.split(folder, 3, folder, force=True)
    assert_matches(ranks(2), tiny("llama"), folder)
    cli("push", folder, "org/shards", env=hub.environment(tmp_path / "home"))
    assert hub.shards_in("org/shards") == folder_bytes(tiny_shards("llama", 2))


def test_the_current_directory_stays_the_same_folder(tmp_path, monkeypatch):
    """So does a mount point, which can't be renamed, and has no room beside it."""
    folder = shutil.copytree(RELEASED / "format-1", tmp_path / "out")
    before = folder.stat().st_ino, tmp_path.stat().st_mtime_ns
    monkeypatch.chdir(folder)
    shardprep.verify(shardprep.split(SOURCE, 2, ".", force=True), source=SOURCE)
    assert (folder.stat().st_ino, tmp_path.stat().st_mtime_ns) == before


def test_a_file_of_mine_that_gets_in_the_way_meanwhile(tmp_path, monkeypatch):
    folder, write = shardprep.split(SOURCE, 1, tmp_path), os.pwrite
    (mine := folder / "rank-01/part-00000.safetensors").parent.mkdir()
    monkeypatch.setattr(os, "pwrite", lambda *args: mine.write_text("mine") and write(*args))
    with pytest.raises(shardprep.ShardprepError, match="no record of writing"):
        shardprep.split(SOURCE, 2, folder, force=True)
    assert mine.read_text() == "mine"
    shardprep.verify(folder, source=SOURCE)


def test_a_link_in_the_successor_s_place_is_not_followed(tmp_path):
    folder, elsewhere = shardprep.split(SOURCE, 1, tmp_path / "out"), tmp_path / "elsewhere"
    shutil.copytree(SOURCE, elsewhere)
    (folder / NEXT).symlink_to(elsewhere)
    with pytest.raises(shardprep.ShardprepError, match="Rename it"):
        shardprep.split(SOURCE, 2, folder, force=True)
    assert folder_bytes(elsewhere) == folder_bytes(SOURCE)


def test_parts_that_are_repacked_leave_no_draft_behind(tiny, tiny_shards, tmp_path):
    folder = shutil.copytree(RELEASED / "format-1", tmp_path / "out")
    options = {"layout": "kernel", "format": "pt", "dtype": "float16"}
    shardprep.split(tiny("bloom"), 2, folder, force=True, **options)
    assert folder_bytes(folder) == folder_bytes(tiny_shards("bloom", 2, **options))
    assert not (folder / NEXT).exists() and not (folder / "rank-02").exists()
