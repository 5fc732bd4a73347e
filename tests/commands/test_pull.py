"""`shardprep pull` gives a checked copy, goes on where it stopped, and repeats no work."""

import shutil

import pytest

import shardprep
from support.models import folder_bytes
from support.processes import TESTS, cli

PART = "rank-01/part-00001.safetensors"


@pytest.fixture
def shards(tiny_shards, tmp_path):
    return shutil.copytree(tiny_shards("llama", 2, max_part_size="300kB"), tmp_path / "shards")


def copied(folder):
    return {name: data for name, data in folder_bytes(folder).items() if name[0] != "."}


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "sample", ["format-1", "format-1-families/bloom-kernel", "format-2/awq", "format-2/vllm"]
)
def test_any_layout_and_format(sample, tmp_path):
    shards = TESTS / "released" / sample
    assert copied(shardprep.pull(shards, tmp_path)) == folder_bytes(shards)


def test_some_ranks_and_then_more(shards, tmp_path):
    node, whole = tmp_path / "node", folder_bytes(shards)
    assert copied(shardprep.pull(shards, node, weights=False)) == {
        name: data for name, data in whole.items() if "/" not in name
    }
    shardprep.verify(shardprep.pull(shards, node, ranks=[1]), ranks=[1])
    assert not (node / "rank-00").exists()
    assert copied(shardprep.pull(shards, node)) == whole
    with pytest.raises(shardprep.ShardprepError, match="ranks 0 to 1"):
        shardprep.pull(shards, node, ranks=[2])


def test_what_is_there_is_not_read_again_unless_it_was_touched(shards, tmp_path, monkeypatch):
    from shardprep.shards import checks

    node, whole, checked = shardprep.pull(shards, tmp_path / "node"), folder_bytes(shards), []
    check = checks.check_part_identity
    monkeypatch.setattr(checks, "check_part_identity", lambda *a: checked.append(a[1]) or check(*a))
    shardprep.pull(shards, node)
    assert not checked
    flip(node / PART, -5000)
    assert copied(shardprep.pull(shards, node)) == whole
    assert {part.name for part in checked} == {PART}


@pytest.mark.parametrize("damaged", ["the source", "the partial copy"])
def test_it_resumes_within_a_file(damaged, shards, tmp_path):
    node, whole = shardprep.pull(shards, tmp_path / "node", ranks=[0]), folder_bytes(shards)
    (node / "rank-01").mkdir()
    (partial := node / f"{PART}.partial").write_bytes(whole[PART][:20_000])
    flip(shards / PART if damaged == "the source" else partial, 10_000)
    assert copied(shardprep.pull(shards, node)) == whole


def test_a_damaged_source_gives_no_loadable_folder(shards, tmp_path):
    flip(shards / PART, -5000)
    with pytest.raises(shardprep.ShardprepError, match=f"{PART} arrived damaged twice"):
        shardprep.pull(shards, node := tmp_path / "node")
    assert not (node / PART).exists() and not (node / "shardprep.json").exists()
    flip(shards / PART, -5000)
    shardprep.verify(shardprep.pull(shards, node))


def test_it_replaces_nothing_that_is_not_its_own(shards, tiny, tiny_shards, tmp_path):
    for number, other in enumerate((tiny("llama"), tiny_shards("opt", 2))):
        folder = shutil.copytree(other, tmp_path / str(number))
        with pytest.raises(shardprep.ShardprepError, match="not from these shards"):
            shardprep.pull(shards, folder)
        assert folder_bytes(folder) == folder_bytes(other)


def test_from_the_hub_with_no_copy_in_its_cache(hub, shards, tmp_path):
    hub.publish("org/shards", shards, branch="tp2")
    env, node = hub.environment(tmp_path / "home"), tmp_path / "node"
    cli("pull", "org/shards", node, "--rank", 1, "--revision", "tp2", env=env)
    shardprep.verify(node, ranks=[1])
    assert not list(tmp_path.glob("home/**/*.safetensors"))


def test_a_source_that_lacks_a_file(shards, tmp_path):
    for name in (PART, "config.json"):
        (source := shutil.copytree(shards, tmp_path / name[:4])).joinpath(name).unlink()
        with pytest.raises(shardprep.ShardprepError, match=name):
            shardprep.pull(source, tmp_path / f"node-{source.name}")
