"""A push of many files keeps to the Hub's advice, and tells of its limits before it uploads."""

import re
from itertools import pairwise

import pytest

import shardprep
from shardprep.publish import upload
from support.hub import LFS, refusal
from support.models import folder_bytes
from support.processes import cli

MANIFEST = "shardprep.json"


def test_a_large_replacement(hub, tiny, tiny_shards, tmp_path):
    new = shardprep.split(tiny("llama", num_hidden_layers=8), 2, tmp_path / "new", max_part_size=1)
    assert len(folder_bytes(new)) > 100
    hub.publish("org/shards", tiny_shards("llama", 2), private=True)
    repo = hub.repos["org/shards"]
    old = repo.commit({f"rank-05/part-{part:05}.safetensors": b"old" for part in range(150)})
    before, env = dict(repo.files()), hub.environment(tmp_path / "home", **LFS)

    hub.interfere = lambda request: refusal(403, "Full") if "/lfs/" in request.path else None
    said = cli("push", new, "org/shards", "--force", status=1, env=env).stderr
    assert re.search(r"Uploading [\d.]+ MB to a private repo.* quota", said)
    assert f"stays at revision {old}" in said and repo.files() == before

    hub.interfere = lambda request: None
    cli("push", new, "org/shards", "--force", env=env)
    assert hub.shards_in("org/shards") == folder_bytes(new)
    states = list(repo.commits.values())[[*repo.commits].index(old) :]
    for first, second in pairwise(states):
        assert len({name for name, _ in first.items() ^ second.items()}) <= 100
    assert not [state for state in states[1:-1] if MANIFEST in state]


def test_too_many_files_in_a_folder(hub, tiny_shards, monkeypatch):
    monkeypatch.setattr(upload.constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(upload, "_ENTRIES_PER_FOLDER", 3)
    with pytest.raises(shardprep.ShardprepError, match="larger --max-part-size"):
        shardprep.push(tiny_shards("llama", 2), "org/shards")
    assert not hub.requests
