"""Real ranks load from a bucket, each its own files."""

import sys
from contextlib import closing

import pytest

import shardprep
from support.models import folder_bytes, logits_of, plain_model, relative_error, tokens_of
from support.processes import run
from support.proxy import Proxy
from support.ranks import ROUTES
from support.stores import outputs_through, weights_read


@pytest.mark.parametrize("route", ROUTES)
def test_both_routes(route, s3, stored, ranks, medium, tmp_path):
    source, _, shards = medium
    options = {"cache_dir": tmp_path}
    model, size = plain_model(source), sum(map(len, folder_bytes(shards, "rank-01/*").values()))
    with closing(Proxy(s3.port)) as first, closing(Proxy(s3.port)) as second:
        arguments = outputs_through, [first.url, second.url], route, stored(shards)
        for logits, tokens in ranks(2).run(*arguments, **options):
            assert relative_error(logits, logits_of(model)) < 1e-5 and tokens == tokens_of(model)
        for number, proxy in enumerate((first, second)):
            assert all(f"/rank-0{number}/" in request.path for request in weights_read(proxy))
        assert size <= sum(request.sent for request in weights_read(second)) < 1.1 * size

        cached = list(tmp_path.rglob("objects/*/rank-*/*.safetensors"))
        assert bool(cached) == (route == "checkpoint")
        if cached:
            second.requests.clear()
            ranks(2).run(*arguments, **options)
            assert sum(request.sent for request in weights_read(second)) < size / 20


@pytest.mark.parametrize("route", ROUTES)
def test_a_rank_fetches_only_its_compressed_bytes(route, s3, bucket, ranks, medium, tmp_path):
    shardprep.split(medium[0], 2, bucket, compress=True, max_part_size="20MB")
    size = sum(len(data) for name, data in s3.files(bucket).items() if "rank-01" in name)
    with closing(Proxy(s3.port)) as first, closing(Proxy(s3.port)) as second:
        arguments = outputs_through, [first.url, second.url], route, bucket
        for logits, _ in ranks(2).run(*arguments, generate=False, cache_dir=tmp_path):
            assert relative_error(logits, logits_of(plain_model(medium[0]))) < 1e-5
        assert size <= sum(request.sent for request in weights_read(second)) < 1.05 * size


def test_the_cache_follows_the_bucket(s3, bucket, ranks, tiny, tiny_shards, tmp_path):
    arguments = outputs_through, [s3.url] * 2, "checkpoint", bucket
    for source in (tiny("llama"), tiny("llama", seed=1)):
        shardprep.split(source, 2, bucket, force=True)
        logits, _ = ranks(2).run(*arguments, cache_dir=tmp_path)[1]
        assert relative_error(logits, logits_of(plain_model(source))) < 1e-5
    s3.delete(f"{bucket}/rank-01/part-00000.safetensors")
    message = ranks(2).refusal(*arguments, cache_dir=tmp_path)
    assert f"{bucket}/rank-01/part-00000.safetensors is missing" in message


def test_a_fork_is_told_that_it_cannot_use_the_client(stored, tiny_shards):
    script = """
import os, sys, shardprep
shardprep.info(sys.argv[1])
if os.fork():
    os.wait()
    shardprep.info(sys.argv[1])
else:
    try:
        shardprep.info(sys.argv[1])
    except shardprep.ShardprepError as error:
        print(error, flush=True)
    os._exit(0)
"""
    result = run([sys.executable, "-c", script, stored(tiny_shards("llama", 2))])
    assert "Start the processes with spawn" in result.stdout
