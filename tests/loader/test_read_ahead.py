"""The disk starts before the imports, within the memory that there is."""

import gc
import os
import shutil
import sys
from unittest import mock

import pytest

import shardprep
from shardprep.base.garbage import no_collections
from shardprep.loader import read_ahead
from support.processes import run
from support.serving import byte_tokenizer


@pytest.mark.parametrize(
    ("call", "parts"),
    [
        ("shardprep.load(folder)", "rank-01/*"),
        ("shardprep.generate(folder, 'a')", "rank-*/*"),
        ("shardprep.cli.commands(['serve', folder, '--port', '0'])", "rank-*/*"),
    ],
)
def test_reading_begins_before_torch_is_imported(call, parts, tiny, tmp_path):
    script = """
import sys, threading, shardprep.cli
shardprep.load
assert threading.active_count() == 1
from shardprep.loader.read_ahead import ReadAhead
def start(self, paths, shared=False):
    print(*paths, {"torch", "transformers", "deepspeed"} & sys.modules.keys())
    sys.exit()
ReadAhead.start, folder = start, sys.argv[1]
"""
    source = shutil.copytree(tiny("llama"), tmp_path / "source")
    byte_tokenizer().save_pretrained(source)
    shards = shardprep.split(source, 2, tmp_path / "shards")
    result = run([sys.executable, "-c", script + call, shards], env={"RANK": "3"})
    assert result.stdout.split() == [*map(str, sorted(shards.glob(parts))), "set()"]


@pytest.mark.parametrize("manifest", [None, "", "[]", '{"tp": 0}', '{"tp": "2"}', '{"tp'])
def test_a_bad_folder_is_left_to_the_checks(manifest, tmp_path):
    if manifest is not None:
        (tmp_path / "shardprep.json").write_text(manifest)
    assert read_ahead.likely_files(tmp_path)[0] == []


@pytest.mark.parametrize(("free", "expected"), [(10**6, 3000), (8000, 2000)])
def test_a_hosts_ranks_take_half_of_its_memory_at_most(free, expected, tmp_path, monkeypatch):
    def sendfile(*arguments):
        counts.append(own(*arguments))

    parts, counts, own = [tmp_path / "first", tmp_path / "second"], [], os.sendfile
    for part in parts:
        part.write_bytes(bytes(1500))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(os, "sendfile", sendfile)
    monkeypatch.setattr(read_ahead.page_cache, "is_cached", lambda *_: False)
    with mock.patch.multiple(read_ahead, SPAN_BYTES=400, free_on_host=lambda: free):
        reading = read_ahead.ReadAhead()
        reading.start(parts)
        for thread in reading.threads:
            thread.join()
    assert sum(counts) == expected


def test_the_collector_is_left_as_it_was_found():
    with no_collections():
        with no_collections():
            pass
        assert not gc.isenabled()
    assert gc.isenabled()
