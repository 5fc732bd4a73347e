"""Splitting from the Hub, through the real client and a loopback server."""

import json
import re
import shutil
import signal
import time

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import shardprep
from shardprep import families
from shardprep.geometry.axes import shape_of
from shardprep.storage.hub.remote_file import RemoteFile
from shardprep.tensors.stored import Stored
from shardprep.write.cutting import stretches_of
from support.hub_protocol import TOKEN
from support.models import folder_bytes, rank_files, read_tensors, write_checkpoint
from support.processes import SHARDPREP, cli, finish, start


@pytest.fixture
def split(hub, tmp_path):
    """Runs `shardprep split` on a repo, into tmp_path/shards, with an empty cache at first."""

    def run(*options, repo="org/model", status=0, **settings):
        env = hub.environment(tmp_path / "home", **settings)
        arguments = ["--model", repo, "--tp", 3, "--output", tmp_path / "shards", *options]
        return cli("split", *arguments, status=status, env=env)

    return run


def weight_requests(hub):
    return [request for request in hub.requests if request.on_cdn]


def cached_weights(tmp_path):
    return [p for p in (tmp_path / "home").rglob("*") if p.suffix in (".safetensors", ".bin")]


def faults(*sequence):
    """Applies each fault in turn to the long requests for weights."""
    pending = iter(sequence)

    def interfere(request):
        span = re.findall(r"\d+", request.headers.get("Range", ""))
        long = len(span) == 2 and int(span[1]) - int(span[0]) > 10**5
        return next(pending, None) if request.on_cdn and long else None

    return interfere


@pytest.mark.parametrize("form", ["safetensors", "zip", "legacy"])
def test_streams_the_weights_once(form, hub, split, larger, tmp_path):
    source, expected = larger
    if form != "safetensors":
        source = write_checkpoint(tmp_path / "bin", source, None)
        zipped = {"_use_new_zipfile_serialization": form == "zip"}
        torch.save(read_tensors(larger[0]), source / "pytorch_model.bin", **zipped)
    commit = hub.publish("org/model", source)
    unwanted = ["training_args.bin", "optimizer.pt", "original/consolidated.00.pt", "tf_model.h5"]
    unwanted += ["pytorch_model.bin"] if form == "safetensors" else []
    hub.repos["org/model"].files().update(dict.fromkeys(unwanted, b"unwanted"))
    result = split()

    assert rank_files(tmp_path / "shards") == rank_files(expected)
    size, largest = max((path.stat().st_size, path) for path in source.iterdir())
    assert size * 0.99 < sum(request.sent for request in weight_requests(hub)) <= 1.02 * size
    assert len(weight_requests(hub)) < 25 and not cached_weights(tmp_path)
    assert not [r.path for r in hub.requests if r.path.endswith(tuple(unwanted))]
    (for_link,) = [r for r in hub.requests if r.path.endswith(largest.name) and not r.on_cdn]
    assert f"/resolve/{commit}/" in for_link.path and "Range" not in for_link.headers

    assert TOKEN in str(for_link.headers)
    assert not any(TOKEN in str(request.headers) for request in weight_requests(hub))
    written = folder_bytes(tmp_path / "shards") | folder_bytes(tmp_path / "home")
    assert not any(TOKEN.encode() in data for data in written.values())
    assert TOKEN not in result.stdout + result.stderr


def test_thousands_of_small_tensors_share_requests(hub, split, tiny, tmp_path):
    hub.publish("org/model", source := tiny("qwen3_moe", num_experts=400, moe_intermediate_size=8))
    split()
    assert len(read_tensors(source)) > 2400 and len(weight_requests(hub)) < 10


@pytest.mark.parametrize(("model_type", "layers"), [("llama", 345), ("qwen3_moe", 114)])
def test_140_gb_stay_inside_the_anonymous_rate_limit(model_type, layers):
    """Even from a mirror with no CDN: one request for each run, as the tests above confirm."""
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=layers)
    tensors, file = [], None
    for _, weight in sorted(families.describe(config.to_dict()).weights.items()):
        if file is None or file.size > 4e9:
            file = RemoteFile(f"{len(tensors):06}", 0, "", {}, None)
        tensors.append(Stored("BF16", shape_of(weight.axes), file, file.size))
        file.size += tensors[-1].nbytes
    assert sum(tensor.nbytes for tensor in tensors) > 140e9
    runs = list(stretches_of(tensors, [(index, 0) for index in range(len(tensors))]))
    headers = 2 * len({tensor.extent.file for tensor in tensors})
    assert len(runs) + headers < 1000


@pytest.mark.oldest
def test_broken_connections_and_errors_change_nothing(hub, split, larger, tmp_path):
    hub.publish("org/model", larger[0], on_xet=False)  # ranges come from the CDN either way
    hub.interfere = faults("drop", 500, "drop", "stall", 429, "drop", 503)
    split(HF_HUB_DOWNLOAD_TIMEOUT=2)
    assert rank_files(tmp_path / "shards") == rank_files(larger[1])


def test_waits_as_long_as_a_429_asks(hub, split, tiny):
    hub.publish("org/model", tiny("llama"))
    times, first_fails = [], faults(429)
    hub.interfere = lambda request: (
        times.append((time.monotonic(), first_fails(request))) or times[-1][1]
    )
    split()
    refused = [fault for _, fault in times].index(429)
    assert times[refused + 1][0] - times[refused][0] >= 1


def test_an_interrupted_stream_resumes(hub, split, larger, tmp_path):
    hub.publish("org/model", larger[0])
    stalls = faults(*[None] * 7, *["stall"] * 9)
    stalled = []
    hub.interfere = lambda request: stalled.append(stalls(request)) or stalled[-1]
    options = ["split", "--model", "org/model", "--tp", 3, "--output", tmp_path / "shards"]
    process = start([*SHARDPREP, *options], hub.environment(tmp_path / "home", SHARDPREP_THREADS=1))
    while "stall" not in stalled and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    assert "Interrupted" in finish(process, status=130).stderr
    hub.requests.clear()
    hub.interfere = lambda request: None
    assert "Resuming" in split().stderr
    assert rank_files(tmp_path / "shards") == rank_files(larger[1])
    assert sum(request.sent for request in weight_requests(hub)) < 60e6


def test_a_server_that_ignores_ranges(hub, split, tiny, tiny_shards, tmp_path):
    hub.publish("org/model", tiny("llama"))
    hub.interfere = lambda request: "whole"
    assert "can't send ranges" in split().stderr
    assert rank_files(tmp_path / "shards") == rank_files(tiny_shards("llama", 3))


def test_a_server_that_starts_ignoring_ranges(hub, split, tiny, tiny_shards, tmp_path):
    hub.publish("org/model", tiny("llama"))
    hub.interfere = faults(*["whole"] * 9)
    assert "--download" in split(status=1).stderr
    split("--download")  # the same work, so it needs no --force
    assert rank_files(tmp_path / "shards") == rank_files(tiny_shards("llama", 3))


def test_download_fills_the_cache_which_then_serves_offline(
    hub, split, tiny, tiny_shards, tmp_path
):
    hub.publish("org/model", tiny("llama"))
    assert "HF_HUB_OFFLINE" in split(status=1, HF_HUB_OFFLINE=1).stderr
    split("--download")
    hub.requests.clear()
    split("--force")
    assert cached_weights(tmp_path) and not weight_requests(hub)
    hub.requests.clear()
    shutil.rmtree(tmp_path / "shards")
    split(HF_HUB_OFFLINE=1)
    assert (
        rank_files(tmp_path / "shards") == rank_files(tiny_shards("llama", 3)) and not hub.requests
    )


def test_revisions(hub, split, tiny, tiny_shards, tmp_path):
    hub.publish("org/model", tiny("opt"))
    commit = hub.publish("org/model", tiny("llama"), branch="v2")
    split("--revision", "v2")
    assert rank_files(tmp_path / "shards") == rank_files(tiny_shards("llama", 3))
    manifest = json.loads((tmp_path / "shards/shardprep.json").read_text())
    assert manifest["source"] == {"name": "org/model", "commit": commit}
    assert "has no revision v3" in split("--revision", "v3", status=1).stderr
    hub.publish("org/model", tiny("llama", seed=1), branch="v2")
    assert "changed source" in split("--revision", "v2", status=1).stderr


def test_gated_missing_and_mistyped_repos(hub, split, tiny, tmp_path):
    hub.publish("org/model", tiny("llama"), gated=True)
    assert "is gated" in split(token="", status=1).stderr
    assert "Check the spelling" in split(repo="org/modle", status=1).stderr
    assert "not a valid Hub id" in split(repo="org/mo--del", status=1).stderr
    assert "does not exist" in split(repo="./org/model", status=1).stderr
    hub.repos["org/model"].commit({"model.gguf": b"GGUF"})
    assert "GGUF" in split(status=1).stderr
    assert not (tmp_path / "shards").exists()


def test_plan_reads_headers_only(hub, larger, tmp_path):
    hub.publish("org/model", larger[0])
    result = cli("plan", "--model", "org/model", "--json", env=hub.environment(tmp_path / "home"))
    assert json.loads(result.stdout)["options"] == shardprep.plan(larger[0])["options"]
    assert sum(request.sent for request in weight_requests(hub)) < 10_000


@pytest.mark.downloads
def test_streaming_the_real_gpt2(tmp_path):
    repo = "openai-community/gpt2"
    cli("split", "--model", repo, "--tp", 2, cwd=tmp_path, env={"HF_HOME": tmp_path / "home"})
    assert not cached_weights(tmp_path)
    downloaded = snapshot_download(repo, allow_patterns=["config.json", "model.safetensors"])
    expected = shardprep.split(downloaded, 2, tmp_path / "expected")
    assert rank_files(tmp_path / "gpt2-tp2") == rank_files(expected)
