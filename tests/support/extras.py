"""For scripts/check-install: uses one extra on SmolLM2's shards, with no test package installed."""

import json
import sys
import time
import urllib.request
from contextlib import closing, suppress
from pathlib import Path

from support.processes import SHARDPREP, cli, free_port, start

QUESTION = "What is the capital of France?"


def cloud(shards):
    from support.stores import S3, environment_for

    with closing(S3(Path("s3").absolute())) as server:
        env, output = environment_for(server.url), f"{server.new_bucket()}/shards"
        cli("split", "--model", shards, "--tp", 3, "--output", output, env=env)
        cli("verify", output, "--source", shards, env=env)


def ray(shards):
    from support.ray_cluster import RayCluster

    with closing(RayCluster([{}])) as cluster:
        options = ["--tp", 3, "--output", "by-ray", "--ray", cluster.address]
        cli("split", "--model", shards, *options, env=cluster.environment)
    cli("verify", "by-ray", "--source", shards)


def deepspeed(shards):
    assert "Paris" in cli("generate", shards, "--prompt", QUESTION).stdout


def serve(shards):
    url = f"http://127.0.0.1:{(port := free_port())}"
    server = start([*SHARDPREP, "serve", shards, "--port", port], stdout=None, stderr=None)
    try:
        while not _answers(f"{url}/health"):
            assert server.poll() is None
            time.sleep(1)
        body = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0}
        reply = urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode())
        assert "Paris" in json.load(reply)["choices"][0]["message"]["content"]
    finally:
        server.terminate()
    assert server.wait() == 0


def _answers(url):
    with suppress(OSError), urllib.request.urlopen(url):
        return True
    return False


if __name__ == "__main__":
    extra, shards = sys.argv[1:]
    {"cloud": cloud, "ray": ray, "deepspeed": deepspeed, "serve": serve}[extra](shards)
    print(f"[{extra}] works.")
