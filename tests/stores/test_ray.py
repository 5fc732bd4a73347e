"""`split --ray`, on a cluster of two nodes."""

import ipaddress
import json
import re
import shutil
import socket
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest
import torch

import shardprep
from support.hub import Hub
from support.models import folder_bytes, rank_files, read_tensors
from support.processes import SHARDPREP, finish, start
from support.proxy import Hold, Proxy, error
from support.ray_cluster import RayCluster
from support.replacing import RELEASED, SOURCE
from support.stores import environment_for


@pytest.fixture(scope="module")
def site(s3, tmp_path_factory):
    """Each node reaches the store through a proxy of its own, and has its own Hub cache."""
    with closing(Proxy(s3.port)) as first, closing(Proxy(s3.port)) as second, closing(Hub()) as hub:
        environments = [
            environment_for(proxy.url) | hub.environment(tmp_path_factory.mktemp("node"))
            for proxy in (first, second)
        ]
        with closing(RayCluster(environments)) as cluster:
            yield SimpleNamespace(cluster=cluster, proxies=[first, second], hub=hub)


@pytest.fixture
def split(site, medium, tmp_path):
    """Starts the command, in tmp_path."""
    for proxy in site.proxies:
        proxy.requests.clear()
        proxy.interfere = lambda request: None

    def run(model, output, *more, address=site.cluster.address):
        options = ["--tp", medium[1]["tp"], "--max-part-size", medium[1]["max_part_size"]]
        options += ["--model", model, "--output", output, "--ray", address, "--json", *more]
        env = site.cluster.environment | site.hub.environment(tmp_path / "home")
        return start([*SHARDPREP, "split", *options], env, cwd=tmp_path)

    return run


def error_of(process):
    result = finish(process, status=1)
    assert "Traceback" not in result.stderr, result.stderr
    return json.loads(result.stdout)["error"]


def test_from_store_to_store(site, split, s3, stored, bucket, medium):
    result = finish(split(stored(medium[0]), bucket))
    assert s3.files(bucket) == folder_bytes(medium[2])
    shown = list(map(int, re.findall(r"Splitting: +(\d+)%", result.stderr)))
    assert shown == sorted(shown) and (shown[0], shown[-1]) == (0, 100)  # one bar
    assert json.loads(result.stdout)["parts"] > 2
    for proxy in site.proxies:  # each node wrote parts, and read the source's config once
        assert any(request.size and "/rank-" in request.path for request in proxy.requests)
        assert not any(request.size and ".json" in request.path for request in proxy.requests)
        assert sum(request.path.endswith("/config.json") for request in proxy.requests) == 1
    for process in site.cluster.processes():
        listening = [c for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
        for host in (ipaddress.ip_address(connection.laddr.ip) for connection in listening):
            assert (getattr(host, "ipv4_mapped", None) or host).is_loopback, process.cmdline()


@pytest.mark.parametrize("kind", ["store", "shared disk"])
def test_a_worker_is_killed(kind, site, split, s3, stored, bucket, medium, tmp_path):
    def has_begun():
        return s3.unfinished(bucket) if kind == "store" else list(tmp_path.glob("out/*/*.tmp"))

    def is_large(request):
        return request.is_chunk if kind == "store" else len(request.span) > 10**5

    # Only two parts are large enough to go in chunks, and Ray may give both to either node.
    holds = [Hold(proxy, is_large, "reset") for proxy in site.proxies]
    process = split(stored(medium[0]), bucket if kind == "store" else "out")
    while not (held := [node for node, hold in enumerate(holds) if hold.reached.wait(0.05)]):
        assert process.poll() is None
    assert has_begun()
    (worker,) = site.cluster.workers(held[-1])
    worker.kill()
    for hold in holds:
        hold.released.set()
    assert json.loads(finish(process).stdout)["tp"] == 2
    written = s3.files(bucket) if kind == "store" else folder_bytes(tmp_path / "out")
    assert written == folder_bytes(medium[2]) and not has_begun()


def test_an_engine_s_layout(split, s3, stored, bucket, tiny, tiny_shards):
    finish(split(stored(tiny("llama")), bucket, "--layout", "vllm", "--dtype", "bfloat16"))
    assert s3.files(bucket) == folder_bytes(
        tiny_shards("llama", 2, layout="vllm", dtype="bfloat16")
    )


def test_compressed_shards(split, s3, stored, bucket, medium, tmp_path):
    source, options, _ = medium
    here = folder_bytes(shardprep.split(source, output=tmp_path / "here", compress=True, **options))
    for output in (bucket, "out"):
        finish(split(stored(source), output, "--compress"))
    assert s3.files(bucket) == folder_bytes(tmp_path / "out") == here


def test_from_the_hub_at_the_driver_s_commit(site, split, medium, tiny, tmp_path):
    commit = site.hub.publish("org/model", medium[0])

    def move_the_branch(request):
        if (tmp_path / "out/shardprep.journal").exists():
            site.hub.interfere = lambda request: None
            site.hub.publish("org/model", tiny("llama"))

    site.hub.interfere = move_the_branch
    assert json.loads(finish(split("org/model", "out")).stdout)["source"]["commit"] == commit
    assert rank_files(tmp_path / "out") == rank_files(medium[2])
    assert site.hub.repos["org/model"].refs["main"] != commit


def test_a_node_that_is_refused_and_a_resume_without_ray(site, split, s3, bucket, medium, proxy):
    source, options, expected = medium
    denied = error(403, "AccessDenied", "Access Denied.")
    for node in site.proxies:
        node.interfere = lambda r: denied if r.method != "HEAD" and "part-00002" in r.path else None
    message = error_of(split(source, bucket))
    assert "worker on 127.0.0.1 failed" in message and "HTTP 403 AccessDenied" in message
    proxy.requests.clear()
    shardprep.split(source, output=bucket, **options)
    assert s3.files(bucket) == folder_bytes(expected) and not s3.unfinished(bucket)
    done = {
        r.path for node in site.proxies for r in node.requests if r.size and "journal." in r.path
    }
    assert done and not done & {request.path for request in proxy.requests if request.size}


def test_nodes_that_see_another_output(site, split, bucket, medium):
    for node in site.proxies:
        node.interfere = lambda r: (404, {}, b"") if r.path.endswith(".journal") else None
    assert f"does not see this split in {bucket}" in error_of(split(medium[0], bucket))


def test_a_wrong_address(split, medium, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        process = split(medium[0], "out", address=f"127.0.0.1:{closed.getsockname()[1]}")
        assert "can't be joined ([Errno 111] Connection refused)" in error_of(process)
    assert not (tmp_path / "out").exists()


def test_force_keeps_the_old_shards_while_the_workers_write(site, split, s3, bucket, medium):
    s3.upload(RELEASED / "format-1", bucket)
    holds = [Hold(proxy, lambda r: r.size and "/rank-" in r.path) for proxy in site.proxies]
    process = split(medium[0], bucket, "--force")
    try:
        holds[0].wait()
        shardprep.verify(bucket, source=SOURCE)
    finally:
        for hold in holds:
            hold.released.set()
    finish(process)
    assert s3.files(bucket) == folder_bytes(medium[2])


def test_a_crc_of_bytes_that_several_workers_read(split, medium, tmp_path):
    tensors, source = read_tensors(medium[0]), tmp_path / "model"
    flat = torch.cat([tensor.flatten() for tensor in tensors.values()])
    views = flat.split([tensor.numel() for tensor in tensors.values()])
    source.mkdir()
    shutil.copy(medium[0] / "config.json", source)
    state = {name: v.view_as(t) for (name, t), v in zip(tensors.items(), views, strict=True)}
    torch.save(state, path := source / "pytorch_model.bin")
    finish(split(source, "sound"))
    assert rank_files(tmp_path / "sound") == rank_files(medium[2])
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    assert "CRC" in error_of(split(source, "damaged"))
