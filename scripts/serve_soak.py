"""Keep a server busy with good requests, bad ones and hang-ups, and watch its memory.

python scripts/serve_soak.py SHARDS [--minutes 10] [--clients 6] [-- OPTIONS OF shardprep serve]

It fails if a good request is lost or its greedy answer changes, if a place is left taken, or if
any process grows after the first fifth of the time. Use float32 shards, whose answers don't
depend on the batch.
"""

import argparse
import asyncio
import random
import socket
import subprocess
import sys
import time
import urllib.request
import warnings
from collections import Counter
from contextlib import contextmanager, suppress

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

MOST_GROWTH = 10_000_000  # bytes, of any one process
PROMPTS = [f"Story {n}: " + "once upon a time " * n for n in range(12)]
BAD = [{"prompt": "long " * 300_000}, {"temperature": -1}, {"suffix": "x"}, {"prompt": [10**9]}]


@contextmanager
def serving(shards, options):
    """The server's process and address, once it can answer."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    own = ["--port", str(port), "--name", "model"]
    process = subprocess.Popen([sys.executable, "-m", "shardprep", "serve", shards, *own, *options])
    try:
        while process.poll() is None:
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                break
            time.sleep(0.2)
        else:
            sys.exit("The server ended.")
        yield psutil.Process(process.pid), f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        process.wait()


async def complete(client, number, stream):
    options = {"model": "model", "prompt": PROMPTS[number], "max_tokens": 4 + number}
    answer = await client.completions.create(temperature=0, stream=stream, **options)
    chunks = [chunk async for chunk in answer] if stream else [answer]
    assert chunks[-1].choices[0].finish_reason
    return "".join(chunk.choices[0].text for chunk in chunks)


async def act(client, chance, expected):
    """Does one thing, and says which."""
    kind = chance.choice(["good", "good", "good", "sampled", "bad", "hang-up", "time-out"])
    number = chance.randrange(len(PROMPTS))
    long = {"model": "model", "prompt": PROMPTS[number], "max_tokens": 500}
    long["extra_body"] = {"ignore_eos": True}
    if kind == "good":
        assert await complete(client, number, chance.random() < 0.5) == expected[number]
    elif kind == "sampled":
        options = {"max_tokens": 5, "n": 2, "top_p": 0.9, "echo": True, "logprobs": 3}
        assert (await client.completions.create(**long | options)).usage.completion_tokens == 10
    elif kind == "bad":
        with suppress(openai.BadRequestError):
            await client.completions.create(**long | chance.choice(BAD))
            raise AssertionError("A bad request was answered.")
    elif kind == "hang-up":
        async with await client.completions.create(stream=True, **long) as chunks:
            await anext(chunks)
    else:
        with suppress(openai.APITimeoutError):
            await client.completions.create(timeout=chance.uniform(0.001, 0.2), **long)
    return kind


async def soak(server, url, options):
    done, processes = Counter(), [server, *server.children(recursive=True)]
    seconds, samples = 60 * options.minutes, []

    async def work(chance):
        while len(samples) < 10:
            done.update([await act(client, chance, expected)])
            await asyncio.sleep(chance.uniform(0, 2 * options.pause))

    async def watch():
        for _ in range(10):
            await asyncio.sleep(seconds / 10)
            # Without mapped files, which the kernel may drop, and so hide a leak.
            uses = [process.memory_info() for process in processes]
            samples.append([use.rss - use.shared for use in uses])
            print(
                done.total(), "requests; MB:", *(size // 10**6 for size in samples[-1]), flush=True
            )

    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        expected = [await complete(client, number, False) for number in range(len(PROMPTS))]
        await asyncio.gather(watch(), *(work(random.Random(n)) for n in range(options.clients)))
    await asyncio.sleep(2)
    with urllib.request.urlopen(f"{url}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    values = {family.name: [sample.value for sample in family.samples] for family in families}
    # An allocator's holdings come and go, so the least of two early and of two late samples.
    growth = max(min(sizes[-2:]) - min(sizes[1:3]) for sizes in zip(*samples, strict=True))
    print(f"{dict(done)}. No good request was lost. Most growth: {growth / 1e6:.1f} MB.")
    assert all(values["shardprep_replica_up"])
    assert not any(values["shardprep_places_taken"] + values["shardprep_replica_sequences"])
    assert growth < MOST_GROWTH


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shards")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=6)
    parser.add_argument("--pause", type=float, default=0.3, help="a client's mean, in seconds")
    parser.add_argument("server_options", nargs="*")
    arguments = parser.parse_intermixed_args()
    warnings.filterwarnings("ignore", "deprecated$")  # the client's view of /v1/completions
    with serving(arguments.shards, arguments.server_options) as started:
        asyncio.run(soak(*started, arguments))
