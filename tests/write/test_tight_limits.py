"""Systems that are short of something end in a result or in a message whose cure works."""

import resource
import sys

import pytest

import shardprep
from support.processes import cli, run


@pytest.mark.parametrize("url", ["https://host/x", "file:///tmp/x"])
@pytest.mark.parametrize("command", ["split", "merge"])
def test_a_url_is_no_output_folder(command, url, tiny_shards, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"tp": 2} if command == "split" else {}
    with pytest.raises(shardprep.ShardprepError, match="is a URL"):
        getattr(shardprep, command)(tiny_shards("llama", 2), output=url, **options)
    assert not list(tmp_path.iterdir())


def test_the_home_of_an_unknown_user(tiny):
    options = ["--model", tiny("llama"), "--tp", 2, "--output", "~nosuchuser/x"]
    assert "no home folder" in cli("split", *options, status=1).stderr


def test_a_path_that_stdout_cannot_encode(tiny, tmp_path):
    options = ["--model", tiny("llama"), "--tp", 2, "--output", tmp_path / "模型"]
    summary = cli("split", *options, env={"PYTHONIOENCODING": "latin-1"}).stdout
    assert r"\u6a21\u578b')" in summary  # which Python reads as the same path


def test_many_ranks_and_few_file_descriptors(tiny, tmp_path):
    sizes = {"hidden_size": 512, "num_attention_heads": 256, "num_key_value_heads": 256}
    split = ["split", "--model", tiny("llama", **sizes), "--tp", 256, "--output"]

    def limited(soft, hard):
        return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))}

    cli(*split, tmp_path / "a", **limited(200, 2048))
    assert "ulimit -n" in cli(*split, tmp_path / "b", status=1, **limited(200, 200)).stderr
    cli(*split, tmp_path / "b", env={"SHARDPREP_THREADS": 1}, **limited(300, 300))


def test_a_limit_on_the_size_of_a_file(larger, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000_000, 20_000_000))

    split = ["split", "--model", larger[0], "--tp", 3, "--output", tmp_path]
    assert "--max-part-size" in cli(*split, status=1, preexec_fn=limit).stderr
    cli(*split, "--max-part-size", "15MB", "--force", preexec_fn=limit)


@pytest.mark.parametrize("started", [0, 2, 4])
def test_no_room_for_a_thread(started, tiny, tmp_path):
    script = f"""
import itertools, threading
from shardprep import cli
start, count = threading.Thread.start, itertools.count()
def start_in_a_full_system(thread):
    threading.stack_size(2**50 if next(count) >= {started} else 0)
    start(thread)
threading.Thread.start = start_in_a_full_system
cli.main()
"""
    options = ["split", "--model", tiny("llama"), "--tp", 2, "--output", tmp_path]
    stderr = run([sys.executable, "-c", script, *options], status=1).stderr
    assert "another thread" in stderr and "Traceback" not in stderr
    shardprep.verify(shardprep.split(tiny("llama"), 2, tmp_path), source=tiny("llama"))
