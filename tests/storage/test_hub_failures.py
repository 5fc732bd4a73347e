"""Reading from a Hub that is down, refuses, or sends the wrong bytes."""

import re
import sys

import pytest

import shardprep
from support.hub import LFS, PAGE, Reply, error_of, refusal
from support.processes import TESTS, cli, run
from support.xet import xet_grant

SOURCE, SHARDS = TESTS / "released/source", TESTS / "released/format-1"
BAD_GZIP = Reply(200, b"not gzip", {"Content-Encoding": "gzip"})
GATED_TOKEN = "Please enable access to public gated repositories in your fine-grained token"
EXPIRED = Reply(403, b"<Error><Message>Request has expired</Message></Error>")


def splitting(name, tmp_path, *options):
    return ["split", "--model", f"org/{name}", "--tp", 3, "--output", tmp_path / name, *options]


def is_long_range(request):
    span = re.findall(r"\d+", request.headers.get("Range", ""))
    return request.on_cdn and len(span) == 2 and int(span[0]) > 1000


def test_each_failure_gets_its_own_message(hub, tmp_path):
    size = (SOURCE / "model.safetensors").stat().st_size

    def bad_gzip_range(request):
        span = f"{request.headers['Range'].replace('=', ' ')}/{size}"
        return Reply(206, BAD_GZIP.body, {**BAD_GZIP.headers, "Content-Range": span})

    weights, config = "GET .*/model.safetensors", "GET .*/config.json"
    entry = {"type": "file", "path": "model.safetensors", "oid": "0"}
    to_cdn = Reply(302, b"", {"Location": f"{hub.cdn}/storage-is-down"})
    cases = {  # which requests, their reply, and what the message must say
        "token": ("", refusal(403, GATED_TOKEN), f"HTTP 403: {GATED_TOKEN}"),
        "expired": ("", refusal(401, "Token has expired"), "Token has expired.*log in"),
        "down": ("", Reply(503, {"error": "Upgrading"}, {"Retry-After": 0}), "HTTP 503.*Wait"),
        "egress": (weights, refusal(403, "Egress limit reached"), "HTTP 403: Egress limit"),
        "cdn": ("/model.safetensors", to_cdn, "file storage keeps refusing.*Request has expired"),
        "page": ("", PAGE, "not the Hub's"),
        "page-listing": ("/tree/", PAGE, "not the Hub's"),
        "page-file": (config, PAGE, "wrong size"),
        "page-range": (weights, PAGE, "not the Hub's"),
        "object-listing": ("/tree/", Reply(200, {}), "not the Hub's"),
        "no-size": ("/tree/", Reply(200, [entry]), "not the Hub's"),
        "text-size": ("/tree/", Reply(200, [entry | {"size": "1"}]), "not the Hub's"),
        "list-error": ("/tree/", Reply(403, ["no"]), "not the Hub's"),
        "gzip-listing": ("/tree/", BAD_GZIP, "garbled"),
        "gzip-file": (config, BAD_GZIP, "garbled"),
        "gzip-range": (weights, bad_gzip_range, "garbled"),
        "xet-token": ("xet-read", refusal(403, "Egress limit reached"), "HTTP 403: Egress limit"),
        "xet": ("xet-read", Reply(*xet_grant(hub.cdn)), "403 Forbidden.*HF_HUB_DISABLE_XET=1"),
    }

    def interfere(request):
        if request.on_cdn:
            return None if request.path.startswith("/cdn/") else EXPIRED
        which, reply, _ = cases[re.search("/org/([^/]+)", request.path)[1]]
        if which == weights and request.method == "HEAD" and request.path.endswith(".safetensors"):
            return Reply(200, b"")  # no link, so the ranges come here
        if re.search(which, f"{request.method} {request.path}"):
            return reply(request) if callable(reply) else reply
        return None

    hub.interfere, commands = interfere, {}
    for name in sorted(cases, key=lambda name: not re.search("gzip|xet$|cdn|range", name)):
        hub.publish(f"org/{name}", SOURCE)  # those that are retried start first
        commands[name] = splitting(name, tmp_path, *["--download"] * name.startswith("xet"))
    for name, result in hub.run_all(commands, tmp_path / "homes", status=1).items():
        assert re.search(cases[name][2], error_of(result)), (name, result.stderr)
    cli(*commands["xet"], env=hub.environment(tmp_path / "homes/xet", **LFS))
    shardprep.verify(tmp_path / "xet", source=SOURCE)


@pytest.mark.oldest
@pytest.mark.parametrize("options", [[], ["--download"]], ids=["range", "download"])
def test_the_cdn_is_tried_again_with_a_new_link(options, hub, tmp_path):
    hub.publish("org/model", SOURCE)
    faults = iter([EXPIRED])
    in_mid_split = (lambda request: request.on_cdn) if options else is_long_range
    hub.interfere = lambda request: next(faults, None) if in_mid_split(request) else None
    env = hub.environment(tmp_path / "home", **LFS)
    cli(*splitting("model", tmp_path, *options), env=env)
    assert next(faults, None) is None
    shardprep.verify(tmp_path / "model", source=SOURCE)


@pytest.mark.parametrize("which", ["/tree/", "/cdn/"], ids=["listing", "range"])
def test_a_lasting_failure_gets_one_round_of_retries(which, hub, tmp_path):
    hub.publish("org/model", SOURCE)
    down = Reply(503, {"error": "Upgrading"}, {"Retry-After": 0})
    hub.interfere = lambda request: down if which in request.path else None
    env = hub.environment(tmp_path / "home")
    assert "HTTP 503" in error_of(cli(*splitting("model", tmp_path), status=1, env=env))
    assert sum(which in request.path for request in hub.requests) == 6


def test_verify_finds_a_bit_flipped_in_a_range(hub, tmp_path):
    hub.publish("org/model", SOURCE)
    hub.interfere = lambda request: "flip" if is_long_range(request) else None
    env = hub.environment(tmp_path / "home")
    cli(*splitting("model", tmp_path), env=env)
    hub.interfere = lambda request: None
    verify = ["verify", tmp_path / "model", "--source", "org/model"]
    assert "differ from org/model in" in cli(*verify, status=1, env=env).stderr
    cli(*splitting("model", tmp_path, "--force"), env=env)
    cli(*verify, env=env)


def test_a_bit_flipped_in_a_download_never_stays_in_the_cache(hub, tmp_path):
    hub.publish("org/model", SOURCE)
    faults = iter(["flip"] * 3)
    hub.interfere = lambda request: next(faults, None) if request.on_cdn else None
    env, command = hub.environment(tmp_path / "home", **LFS), splitting("model", tmp_path)
    assert "arrived damaged" in cli(*command, "--download", status=1, env=env).stderr
    cli(*command, "--download", env=env)
    shardprep.verify(tmp_path / "model", source=SOURCE)


# The calls that `Shards` makes on rank 0 and on the others, which need no torch.
FETCH = """
import sys
from shardprep.shards.parsing import read_manifest
from shardprep.storage.opening import open_location
commit = open_location("org/shards", ("shardprep.json",)).origin.commit
source = open_location("org/shards", ("shardprep.json",), pinned=commit)
print(source.fetch([name for name in read_manifest(source).files if name < sys.argv[1]]))
"""


@pytest.mark.oldest
@pytest.mark.parametrize("fault", [503, 403, "hang", PAGE], ids=["503", "403", "hang", "page"])
def test_cached_shards_outlast_an_outage(fault, hub, tmp_path):
    hub.publish("org/shards", SHARDS)
    env = hub.environment(tmp_path / "home", HF_HUB_ETAG_TIMEOUT=1, HF_HUB_DOWNLOAD_TIMEOUT=1)
    fetch = [sys.executable, "-c", FETCH, "z"]
    folder = run(fetch, env=env | {"HF_HUB_ETAG_TIMEOUT": 10}).stdout
    hub.interfere = lambda request: fault
    hub.requests.clear()
    assert run(fetch, env=env).stdout == folder and len(hub.requests) == 1
    merged = cli("merge", "org/shards", "--output", tmp_path / "merged", env=env)
    assert "Using only what is cached" in merged.stderr and len(hub.requests) == 3
    shardprep.verify(SHARDS, source=tmp_path / "merged")


def test_a_partly_filled_cache_waits_for_the_hub(hub, tmp_path):
    hub.publish("org/shards", SHARDS)
    env = hub.environment(tmp_path / "home")
    run([sys.executable, "-c", FETCH, "rank-01"], env=env)
    hub.requests.clear()
    offline = env | {"HF_HUB_OFFLINE": 1}
    run([sys.executable, "-c", FETCH, "rank-01"], env=offline)
    assert "HF_HUB_OFFLINE" in error_of(cli("verify", "org/shards", status=1, env=offline))
    assert not hub.requests
    faults = iter([503] * 3)
    hub.interfere = lambda request: next(faults, None)
    cli("merge", "org/shards", "--output", tmp_path / "merged", env=env)
    assert next(faults, None) is None
    shardprep.verify(SHARDS, source=tmp_path / "merged")
