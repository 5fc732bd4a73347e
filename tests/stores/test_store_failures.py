"""Killed writers, rival writers, changing sources and a store that fails."""

import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import shardprep
from shardprep.storage.cloud import bucket as client
from support.models import folder_bytes
from support.processes import SHARDPREP, finish, start
from support.proxy import Hold, error

SLOW_DOWN = error(503, "SlowDown", "Please reduce your request rate.")


def start_split(source, options, output):
    arguments = ["--tp", options["tp"], "--max-part-size", options["max_part_size"]]
    return start([*SHARDPREP, "split", "--model", source, *arguments, "--output", output])


def of_the_last_part(shards):
    last = max(path.name for path in shards.glob("rank-00/*"))
    return lambda request: request.is_chunk and request.path.endswith(last)


def test_killed_it_resumes_by_part_and_cleans_up(s3, stored, bucket, proxy, medium):
    source, options, expected = medium
    hold = Hold(proxy, of_the_last_part(expected), "reset")
    process = start_split(stored(source), options, bucket)
    hold.wait()
    process.kill()
    process.communicate()
    hold.released.set()
    assert s3.unfinished(bucket)
    with pytest.raises(shardprep.ShardprepError, match="unfinished"):
        shardprep.verify(bucket)

    s3.put(f"{bucket}/rank-01/part-00001.safetensors", b"changed since")
    proxy.requests.clear()
    shardprep.split(stored(source), output=bucket, **options)
    assert s3.files(bucket) == folder_bytes(expected) and not s3.unfinished(bucket)
    written = {r.path[-17:-12] for r in proxy.requests if r.size and "/rank-" in r.path}
    assert written == {"00001", f"{shardprep.info(bucket)['parts'] - 1:05}"}


def test_interrupted_it_gives_its_uploads_up(s3, stored, bucket, proxy, medium):
    late = (medium[0] / "model.safetensors").stat().st_size - 10**6  # in the last layer
    reads = Hold(proxy, lambda request: len(request.span) > 10**5 and request.span.stop > late)
    process = start_split(stored(medium[0]), {"tp": 1, "max_part_size": "5GB"}, bucket)
    reads.wait()
    while not s3.unfinished(bucket):
        time.sleep(0.02)
    process.send_signal(signal.SIGTERM)
    assert "Interrupted" in finish(process, status=130).stderr
    reads.released.set()
    assert not s3.unfinished(bucket)


def test_an_outage_can_be_interrupted(stored, bucket, proxy, medium):
    hold = Hold(proxy, lambda request: True)
    process = start_split(stored(medium[0]), medium[1], bucket)
    hold.wait()
    process.send_signal(signal.SIGINT)
    process.wait(20)  # before the client's own time-out
    assert "Interrupted" in finish(process, status=130).stderr
    hold.released.set()


@pytest.mark.parametrize("fault", [SLOW_DOWN, "reset", "lose", "drop"], ids=lambda f: str(f)[:6])
def test_every_request_fails_once(fault, s3, stored, bucket, proxy, medium):
    source, options, expected = medium
    failed = set()

    def interfere(request):
        """A range that is resumed keeps its end."""
        key = request.method, request.path, str(request.query), request.span.stop
        return None if key in failed else failed.add(key) or fault

    proxy.interfere = interfere
    shardprep.split(stored(source), output=bucket, **options)
    assert s3.files(bucket) == folder_bytes(expected) and not s3.unfinished(bucket)
    assert len(failed) > 50


def test_a_read_that_stalls(s3, stored, bucket, proxy, tiny, tiny_shards, monkeypatch):
    monkeypatch.setattr(client, "SILENCE", timedelta(seconds=1))
    faults = iter(["stall"])
    proxy.interfere = lambda r: next(faults, None) if r.path.endswith("safetensors") else None
    output = shardprep.split(stored(tiny("llama")), 2, bucket)
    assert s3.files(output) == folder_bytes(tiny_shards("llama", 2))


@pytest.mark.parametrize("which", ["is_chunk", "ends_upload"])
def test_an_outage_in_the_middle(which, s3, stored, bucket, proxy, medium, monkeypatch):
    monkeypatch.setattr(client, "RETRIES", 2)
    source, options, expected = medium
    proxy.interfere = lambda request: SLOW_DOWN if getattr(request, which) else None
    with pytest.raises(shardprep.ShardprepError, match=r"HTTP 503 SlowDown: Please reduce.*Wait"):
        shardprep.split(stored(source), output=bucket, **options)
    proxy.interfere = lambda request: None
    shardprep.split(stored(source), output=bucket, **options)
    assert s3.files(bucket) == folder_bytes(expected) and not s3.unfinished(bucket)


def test_an_outage_is_not_taken_for_damage(s3, stored, bucket, proxy, tiny, monkeypatch):
    monkeypatch.setattr(client, "RETRIES", 1)
    before = s3.files(shardprep.split(tiny("llama"), 2, bucket))
    proxy.interfere = lambda r: SLOW_DOWN if r.method == "GET" and ".json" in r.path else None
    with pytest.raises(shardprep.ShardprepError, match="HTTP 503"):
        shardprep.split(tiny("llama"), 3, bucket, force=True)
    assert s3.files(bucket) == before


@pytest.mark.parametrize("moment", ["reading", "ignoring the condition", "after reading"])
def test_a_source_that_changes(moment, s3, bucket, proxy, tiny):
    source, output = s3.upload(tiny("llama"), f"{bucket}/in"), f"{bucket}/out"
    trigger = "/rank-00/" if moment == "after reading" else "/shardprep.journal"
    other = (tiny("llama", seed=1) / "model.safetensors").read_bytes()

    def interfere(request):
        if request.method == "PUT" and request.path.find(trigger) > 0:
            s3.put(f"{source}/model.safetensors", other)
        if moment.startswith("ignoring") and len(span := request.span) > 10**5 and span.start:
            sent = f"bytes {span.start}-{span[-1]}/{len(other)}"
            return 206, {"Content-Range": sent, "ETag": '"new"'}, other[span.start : span.stop]

    proxy.interfere = interfere
    with pytest.raises(shardprep.ShardprepError, match=r"changed while it was being read.*--force"):
        shardprep.split(source, 2, output)
    assert "shardprep.json" not in s3.names(output)
    proxy.interfere = lambda request: None
    shardprep.verify(shardprep.split(source, 2, output, force=True), source=tiny("llama", seed=1))


def test_a_second_writer_takes_over(s3, stored, bucket, proxy, tiny, tiny_shards):
    first, second = stored(tiny("llama")), tiny("llama", seed=1)
    has_claimed = lambda: any(r.method == "PUT" for r in proxy.requests)  # noqa: E731
    hold = Hold(proxy, lambda request: request.path.endswith("l.safetensors") and has_claimed())
    with ThreadPoolExecutor() as pool:
        overtaken = pool.submit(shardprep.split, first, 2, bucket)
        hold.wait()
        with pytest.raises(shardprep.ShardprepError, match="--force"):
            shardprep.split(second, 2, bucket)
        shardprep.split(second, 2, bucket, force=True)
        hold.released.set()
        with pytest.raises(shardprep.ShardprepError, match="Another shardprep has taken"):
            overtaken.result()
    shardprep.verify(bucket, source=second)
    assert s3.files(bucket).keys() == folder_bytes(tiny_shards("llama", 2)).keys()


@pytest.mark.parametrize("seed", range(6))
def test_racing_writers_never_leave_wrong_shards_that_verify(seed, bucket, proxy, tiny):
    chance, sources = random.Random(seed), [tiny("llama"), tiny("llama", seed=1)]
    proxy.interfere = lambda request: time.sleep(chance.expovariate(100))

    def write(source):
        time.sleep(chance.uniform(0, 0.3))
        return shardprep.split(source, 2, bucket, force=True, max_part_size="500kB")

    with ThreadPoolExecutor() as pool:
        errors = [job.exception() for job in [pool.submit(write, source) for source in sources]]
    assert all(isinstance(error, shardprep.ShardprepError | None) for error in errors)
    proxy.interfere = lambda request: None
    try:
        shardprep.verify(bucket)
    except shardprep.ShardprepError:
        winner = sources[0]
        write(winner)
    else:
        named = shardprep.info(bucket)["source"]["name"]
        winner = next(source for source in sources if source.name == named)
    shardprep.verify(bucket, source=winner)


def test_a_file_that_is_replaced_before_the_commit(s3, bucket, proxy, tiny, tiny_shards):
    def interfere(request):
        if request.method == "PUT" and request.path.endswith("journal.00001"):
            s3.put(f"{bucket}/rank-00/part-00000.safetensors", b"a late writer's")

    proxy.interfere = interfere
    with pytest.raises(shardprep.ShardprepError, match=r"Something else changed.*again"):
        shardprep.split(tiny("llama"), 2, bucket, max_part_size="500kB")
    proxy.interfere = lambda request: None
    shardprep.split(tiny("llama"), 2, bucket, max_part_size="500kB")
    assert s3.files(bucket) == folder_bytes(tiny_shards("llama", 2, max_part_size="500kB"))
