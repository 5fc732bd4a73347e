"""`--force` in a bucket keeps the old shards loadable until the new ones are whole."""

import threading
from concurrent.futures import ThreadPoolExecutor

import botocore.session
import pytest

import shardprep
from shardprep.storage.cloud import amazon
from support.models import folder_bytes
from support.proxy import Hold, error
from support.replacing import MINE, RELEASED, SOURCE, assert_no_mix


def is_copy(request):
    return "x-amz-copy-source" in request.headers


def test_stopped_at_every_step(s3, bucket, proxy, tmp_path, monkeypatch):
    folder, lock, moments = s3.upload(RELEASED / "format-1-int8", bucket), threading.Lock(), []
    for name, data in MINE.items():
        s3.put(f"{folder}/{name}", data)
    old, new = s3.files(folder), folder_bytes(shardprep.split(SOURCE, 1, tmp_path / "new")) | MINE

    session = botocore.session.Session()  # each new one would take longer than a step
    monkeypatch.setattr(botocore.session, "Session", lambda: session)

    class OneByOne(proxy._server.RequestHandlerClass):
        def _forward(self, body):
            if self.command in ("GET", "HEAD"):
                return super()._forward(body)
            with lock:
                moments.append(s3.files(folder))
                return super()._forward(body)

    proxy._server.RequestHandlerClass = OneByOne
    shardprep.split(SOURCE, 1, folder, force=True)
    assert s3.files(folder) == new
    assert sum("shardprep.json" not in files for files in moments) > 5
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.url)
    whole = next(i for i, files in enumerate(moments) if "shardprep.next/shardprep.json" in files)
    for files in [moments[whole // 2], *moments[whole:]]:
        assert_no_mix(files, old, new)
        moment = f"{s3.new_bucket()}/shards"
        for name, data in files.items():
            s3.put(f"{moment}/{name}", data)
        shardprep.verify(moment)
        assert s3.files(shardprep.split(SOURCE, 1, moment, force=True)) == new


def test_large_objects_are_copied_in_chunks(s3, bucket, proxy, medium, tmp_path, monkeypatch):
    """As S3 demands above 5 GB. A refusal midway leaves the new split, and no upload in the end."""
    monkeypatch.setattr(amazon, "COPY_CHUNK", 2**23)
    s3.upload(RELEASED / "format-1-int8", bucket)
    refusal = error(403, "AccessDenied", "No")
    proxy.interfere = lambda request: refusal if is_copy(request) and request.is_chunk else None
    with pytest.raises(shardprep.ShardprepError, match=r"could not copy.*AccessDenied"):
        shardprep.split(medium[0], 1, bucket, force=True)
    shardprep.verify(bucket, source=medium[0])
    proxy.interfere = lambda request: None
    proxy.requests.clear()
    shardprep.split(medium[0], 1, bucket, force=True)
    assert s3.files(bucket) == folder_bytes(shardprep.split(medium[0], 1, tmp_path / "fresh"))
    assert sum(is_copy(request) and request.is_chunk for request in proxy.requests) == 5
    assert sum(request.size + request.sent for request in proxy.requests) < 40e6  # one check
    assert not s3.unfinished(bucket)


def test_a_second_writer_takes_a_switch_over(s3, bucket, proxy, tmp_path):
    s3.upload(RELEASED / "format-1-int8", bucket)
    first = iter([True])
    hold = Hold(proxy, lambda r: r.path.endswith("next/shardprep.journal.switch") and is_due(r))

    def is_due(request):
        """Its first look at the record once the old manifest is gone."""
        return "shardprep.json" not in s3.names(bucket) and next(first, False)

    with ThreadPoolExecutor() as pool:
        overtaken = pool.submit(shardprep.split, SOURCE, 2, bucket, force=True)
        hold.wait()
        shardprep.split(SOURCE, 1, bucket, force=True)
        hold.released.set()
        with pytest.raises(shardprep.ShardprepError, match="Another shardprep has taken"):
            overtaken.result()
    assert s3.files(bucket) == folder_bytes(shardprep.split(SOURCE, 1, tmp_path / "fresh"))
