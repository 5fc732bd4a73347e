"""What counts as a folder, a Hub id or a URL, and what a folder lists."""

from pathlib import Path

import pytest

import shardprep
from shardprep.storage.addresses import local_path
from shardprep.storage.local.folder import Folder

READERS = {
    "model": lambda where: shardprep.plan(where),
    "verify": lambda where: shardprep.verify(where),
    "merge": lambda where: shardprep.merge(where, "merged"),
    "push": lambda where: shardprep.push(where, "org/shards"),
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("url", [Path("ftp://host/x"), "file:///x", "simplecache::s3://bucket/x"])
def test_a_url_is_refused(url, reader):
    with pytest.raises(shardprep.ShardprepError, match=r"is a URL.*local folder"):
        READERS[reader](url)


@pytest.mark.parametrize(
    ("url", "cure"),
    [
        ("https://hub.example/org/name", "org/name."),
        ("https://hub.example/org/name.git", "org/name."),
        ("https://hub.example/org/name/tree/main?library=transformers", "org/name."),
        ("https://hub.example/org/name/tree/v2", "org/name with revision v2."),
        ("hf://org/name", "org/name."),
    ],
)
def test_a_hub_page_is_answered_with_its_id(url, cure):
    with pytest.raises(shardprep.ShardprepError, match=f"give its id: {cure} "):
        shardprep.plan(url)


def test_a_folder_that_looks_like_a_url_can_be_named():
    Path("s3:/bucket").mkdir(parents=True)
    assert local_path(local_path("./s3:/bucket")).is_dir()
    with pytest.raises(shardprep.ShardprepError, match="is a URL"):
        local_path("s3://bucket")


@pytest.mark.parametrize("reader", READERS)
def test_the_home_of_an_unknown_user(reader):
    with pytest.raises(shardprep.ShardprepError, match="no home folder ~nosuchuser"):
        READERS[reader]("~nosuchuser/x")


def test_home_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert local_path("~/x") == tmp_path / "x"


def test_a_folder_lists_side_files_two_folders_deep(tmp_path):
    listed = ["1_Pooling/config.json", "a/b/model.safetensors", "config.json"]
    skipped = [".git/HEAD", "a/.cache/x", "a/b/c/deep", "checkpoint-5/config.json", "rank-00/part"]
    for name in listed + skipped:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "dangling").symlink_to("nowhere")
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "1_Pooling/loop").symlink_to("loop")
    top = [".git", "1_Pooling", "a", "checkpoint-5", "dangling", "loop", "rank-00"]
    assert Folder(tmp_path).names() == sorted([*listed, *top, "1_Pooling/loop"])
    assert Folder(tmp_path).names_in("") == ["config.json"]
    assert Folder(tmp_path).names_in("a/b/c") == ["deep"]
    assert [Folder(tmp_path).names_in(name) for name in ("nowhere", "..", "a")] == [[], [], []]
