"""Where credentials come from, what each refusal says, and that no secret is shown."""

import json
import re
import socket
import sys

import pytest

import shardprep
from shardprep.storage.cloud import bucket as client
from support.processes import run
from support.proxy import error
from support.stores import KEY_ID, SECRET


def refusal(call, *arguments, **options):
    with pytest.raises(shardprep.ShardprepError) as raised:
        call(*arguments, **options)
    message = str(raised.value)
    assert not re.search(f"{KEY_ID}|{SECRET}|hush|\n", message), message
    return message


@pytest.fixture
def shards(stored, tiny_shards):
    return stored(tiny_shards("llama", 2))


@pytest.fixture
def no_keys(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


def test_what_is_missing(bucket, tiny):
    words = r"HTTP 404 NoSuchBucket: The specified bucket does not exist\). Check its name"
    assert re.search(words, refusal(shardprep.plan, "s3://no-such-bucket/model"))
    assert re.search(words, refusal(shardprep.split, tiny("llama"), 2, "s3://no-such-bucket/out"))
    assert f"nothing under {bucket}/modle" in refusal(shardprep.plan, f"{bucket}/modle")
    assert "Leave it out" in refusal(shardprep.plan, bucket, revision="v2")


def test_wrong_credentials(shards, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hush-a-wrong-secret")
    assert "HTTP 403 SignatureDoesNotMatch: The request sig" in refusal(shardprep.info, shards)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "hush\nhush")
    assert "can't be sent" in refusal(shardprep.info, shards)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", f"{KEY_ID}\n")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"{SECRET}\n")
    assert shardprep.info(shards)["tp"] == 2


def test_a_public_bucket(s3, no_keys, tiny, tiny_shards, monkeypatch):
    public = s3.new_bucket(anyone_may=["s3:GetObject", "s3:ListBucket"])
    shards = s3.upload(tiny_shards("llama", 2), f"{public}/shards")
    assert "AWS_SKIP_SIGNATURE=true" in refusal(shardprep.verify, shards)
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    shardprep.verify(shards)
    message = refusal(shardprep.split, tiny("llama"), 2, f"{public}/out")
    assert re.search(r"can't write to .*HTTP 403 AccessDenied: Access Denied", message)


def test_a_profile(s3, shards, no_keys, tmp_path, monkeypatch):
    keys = json.dumps({"Version": 1, "AccessKeyId": KEY_ID, "SecretAccessKey": SECRET})
    (tmp_path / "keys").write_text(keys)
    profile = f"endpoint_url = {s3.url}\ncredential_process = cat {tmp_path}/keys"
    (tmp_path / "config").write_text(f"[profile lab]\n{profile}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lap")
    assert "(lap) could not be found" in refusal(shardprep.verify, shards)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert client.Bucket(client.StoreUrl("s3", "b", "")).service.settings["endpoint"] == s3.url
    shardprep.verify(shards)


def test_a_bucket_in_another_region(shards, proxy):
    region = {"x-amz-bucket-region": "eu-north-1"}
    moved = error(301, "PermanentRedirect", "Use the bucket's own endpoint.", region)

    def as_amazon(request):
        if "/eu-north-1/" not in request.headers["authorization"]:
            return moved
        return (200, region, b"") if request.method == "HEAD" else None

    proxy.interfere = as_amazon
    shardprep.verify(shards)


def test_a_store_that_is_down_or_is_none(shards, proxy, monkeypatch):
    monkeypatch.setattr(client, "RETRIES", 1)
    quoting = f"No key {KEY_ID} at https://host/x?X-Amz-Signature=hush"
    for reply, words in [
        (error(500, "InternalError", "We &amp; you"), r"HTTP 500 InternalError: We & you\). Wait"),
        (error(403, "InvalidAccessKeyId", quoting), "InvalidAccessKeyId: No key <AWS_ACCESS"),
        ((502, {}, b"<html>hush</html>"), "HTTP 502 Bad Gateway"),
        ((200, {}, b"Sign in to the network"), "no usable answer.*any proxy"),
        ("reset", "can't be reached"),
    ]:
        proxy.interfere = lambda request, reply=reply: reply
        assert re.search(words, refusal(shardprep.info, shards))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert "can't be reached (Connection refused)" in refusal(shardprep.info, shards)
    for endpoint in (proxy.url.removeprefix("http://"), proxy.url.replace("//", "//me:hush@")):
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        assert "Set AWS_ENDPOINT_URL to a URL" in refusal(shardprep.info, shards)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("s3://me:hush/hush@bucket/x", "s3://bucket/x was given with credentials"),
        ("az://container/x?sv=1&sig=hush", "az://container/x was given with credentials"),
        ("https://me:hush@host/a/b/c?X-Amz-Signature=hush", "https://host/a/b/c is a URL"),
        ("https://host/a/b?X-Amz-Signature=hush", "https://host/a/b is a URL"),
        ("s3://", "like s3://bucket/folder"),
        ("gs://bucket/a/../b", "like gs://bucket/folder"),
    ],
)
def test_urls_that_are_refused(url, words, tiny):
    assert words in refusal(shardprep.plan, url)
    assert words in refusal(shardprep.split, tiny("llama"), 2, url)


def test_uploads_that_may_not_be_listed(s3, bucket, proxy, tiny, capsys):
    denied = error(403, "AccessDenied", "Access Denied.")
    proxy.interfere = lambda r: denied if r.method == "PUT" and "/rank-" in r.path else None
    refusal(shardprep.split, tiny("llama"), 2, bucket)
    proxy.interfere = lambda request: denied if "uploads" in request.query else None
    shardprep.verify(shardprep.split(tiny("llama"), 2, bucket))
    assert "unfinished uploads may be left" in capsys.readouterr().err


def test_the_extras_are_needed_only_when_used(tiny, tmp_path):
    script = f"""
import sys
sys.modules.update(obstore=None, botocore=None, ray=None)
import shardprep
shardprep.split("{tiny("llama")}", 2, "{tmp_path}/out")
for options in ({{"output": "s3://bucket/out"}}, {{"output": "{tmp_path}/2", "ray": "auto"}}):
    try:
        shardprep.split("{tiny("llama")}", 2, **options)
    except shardprep.ShardprepError as error:
        print(error)
"""
    cloud, ray = run([sys.executable, "-c", script]).stdout.splitlines()
    assert "pip install '.[cloud]'" in cloud and "pip install '.[ray]'" in ray
