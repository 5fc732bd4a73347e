"""A cached copy that rots is fetched again, and a cache that can't be written is named."""

import json
import resource
import shutil
import sys

import pytest
import torch
from safetensors.torch import save_file

import shardprep
from shardprep.storage.opening import open_location
from support.disk import flip
from support.hub import LFS
from support.models import folder_bytes
from support.processes import cli, run

PART = "rank-01/part-00000.safetensors"


@pytest.fixture
def adapter(tiny, tmp_path):
    (folder := tmp_path / "adapter").mkdir()
    config = json.loads((tiny("llama") / "config.json").read_text())
    width, chance, tensors = config["hidden_size"], torch.Generator().manual_seed(0), {}
    for layer in range(config["num_hidden_layers"]):
        key = f"base_model.model.model.layers.{layer}.mlp.down_proj.lora_"
        tensors[key + "A.weight"] = torch.randn(4, config["intermediate_size"], generator=chance)
        tensors[key + "B.weight"] = torch.randn(width, 4, generator=chance)
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["down_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


def test_an_adapter_that_rots_in_the_cache(s3, bucket, adapter, tiny, tmp_path, capsys):
    url = s3.upload(adapter, f"{bucket}/lora")
    first = shardprep.split(tiny("llama"), 1, tmp_path / "first", adapter=url)
    (copy,) = (p for p in tmp_path.glob("cache/*/*/*.safetensors") if not p.parent.suffix)
    flip(copy, -1)
    second = shardprep.split(tiny("llama"), 1, tmp_path / "second", adapter=url)
    assert folder_bytes(second) == folder_bytes(first)
    assert capsys.readouterr().err.count("is damaged, so it is fetched again") == 1


def test_an_adapter_that_rots_in_the_hubs_cache(hub, adapter, tiny, tmp_path):
    hub.publish("org/lora", adapter)
    split = ["split", "--model", tiny("llama"), "--tp", 1, "--adapter", "org/lora", "--output"]
    cli(*split, tmp_path / "first", env=(env := hub.environment(tmp_path / "home")))
    flip(next(tmp_path.glob("home/hub/*/snapshots/*/*.safetensors")), -1)
    assert "fetched again" in cli(*split, tmp_path / "second", env=env).stderr
    assert folder_bytes(tmp_path / "second") == folder_bytes(tmp_path / "first")


def test_only_what_rots_is_fetched_again(proxy, stored, tiny_shards, tmp_path):
    shards, names = tiny_shards("llama", 2), [PART, "config.json"]
    source = open_location(stored(shards), ())
    folder = source.fetch(names)
    for name in names:
        flip(folder / name, -20)
        proxy.requests.clear()
        source.fetch(names)
        assert (folder / name).read_bytes() == (shards / name).read_bytes()
        assert all(request.path.endswith(name) for request in proxy.requests)

    proxy.requests.clear()  # a copy that arrived wrong agrees with its record
    assert source.refetch(PART) and proxy.requests
    assert not source.refetch("rank-00/part-00000.safetensors")
    assert not open_location(shards, ()).for_loading(names).refetch(PART)


REFETCH = f"""
from shardprep.storage.opening import open_location
for address in ("org/shards", "org/nested/tp2"):
    store = open_location(address, ("shardprep.json",)).for_loading(["config.json", "{PART}"])
    for name in ("config.json", "{PART}"):
        right = store.local_path(name).read_bytes()
        store.local_path(name).write_bytes(right[::-1])
        assert store.refetch(name) and store.local_path(name).read_bytes() == right
    assert not store.refetch("rank-00/part-00000.safetensors")
"""


def test_a_rank_can_fetch_again_from_the_hub(hub, tiny_shards, tmp_path):
    hub.publish("org/shards", shutil.copytree(tiny_shards("llama", 2), tmp_path / "nested/tp2"))
    hub.publish("org/nested", tmp_path / "nested")
    run([sys.executable, "-c", REFETCH], env=hub.environment(tmp_path / "home"))
    offline = hub.environment(tmp_path / "home", HF_HUB_OFFLINE=1)
    error = run([sys.executable, "-c", REFETCH], 1, offline).stderr
    assert "config.json is damaged, and can't be fetched again. The Hub can't be reached" in error


@pytest.mark.parametrize("store", ["bucket", "hub"])
def test_a_failed_write_names_the_cache(store, s3, bucket, hub, adapter, tiny, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    hub.publish("org/lora", adapter)
    address = s3.upload(adapter, bucket) if store == "bucket" else "org/lora"
    split = ["split", "--model", tiny("llama"), "--tp", 1, "--output", tmp_path / "shards"]
    env = hub.environment(tmp_path / "cache", PYTHONDONTWRITEBYTECODE=1, **LFS)
    error = cli(*split, "--adapter", address, status=1, env=env, preexec_fn=limit).stderr
    assert f"copied to the cache, {tmp_path / 'cache'}" in error and "File too large" in error
    assert not [*tmp_path.rglob("*.partial")]
