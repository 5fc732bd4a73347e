"""`shardprep serve` beside `transformers serve`, on one GPU with Llama-3-8B's shape."""

import asyncio
import random
import re
import socket
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager

import aiohttp
import msgspec
import tokenizers
import torch
import transformers

import shardprep
from benchmarks import models
from benchmarks.measure import SHARDPREP, print_table, set_cache

PROMPT_TOKENS, NEW_TOKENS, STREAMS = 128, 128, 32
VOCABULARY = 128256
OURS = "shardprep serve"
TRANSFORMERS = [sys.executable, "-m", "transformers.cli.transformers", "serve"]


def make_model(folder, layers):
    """Each token is a word, so that a client can count them. None of them ends an answer."""
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        intermediate_size=14336,
        num_key_value_heads=8,
        num_hidden_layers=layers,
        max_position_embeddings=8192,
        rope_parameters={"rope_type": "default", "rope_theta": 500000.0},
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
        eos_token_id=VOCABULARY,
    )
    models.generate(folder, config, encode=lambda name, tensor: {name: tensor.bfloat16()})
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template="{{ messages[0].content }}"
    ).save_pretrained(folder)
    return folder


@contextmanager
def running(command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = ["--host", "127.0.0.1", "--port", port]
    process = subprocess.Popen(list(map(str, command + address)), stdout=sys.stderr)
    try:
        yield process, f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()


async def ask(session, name, prompt, count):
    """The prompt's and the answer's words, when it was asked for, and when each new word came."""
    body = {"model": name, "messages": [{"role": "user", "content": prompt}], "stream": True}
    body |= {"max_tokens": count, "temperature": 0}
    words, times, asked = [], [], time.perf_counter()
    async with session.post("/v1/chat/completions", json=body) as response:
        response.raise_for_status()
        async for line in response.content:
            if line.startswith(b"data: {"):
                for choice in msgspec.json.decode(line[6:])["choices"]:
                    words += (new := (choice["delta"].get("content") or "").split())
                    times += [time.perf_counter()] * len(new)
    assert len(words) == count, f"{len(words)} tokens came instead of {count}."
    return prompt.split() + words, asked, times


async def measure(process, url, name, repeats, streams, count):
    """Both servers get the same prompts, none twice, and an untimed round of each size first."""
    chooser, started = random.Random(0), time.perf_counter()

    async def round_of(width, tokens):
        drawn = [chooser.choices(range(VOCABULARY), k=PROMPT_TOKENS) for _ in range(width)]
        prompts = [" ".join(f"w{i}" for i in ids) for ids in drawn]
        return await asyncio.gather(*(ask(session, name, prompt, tokens) for prompt in prompts))

    async with aiohttp.ClientSession(url) as session:
        while True:
            assert process.poll() is None, "The server ended."
            try:
                async with session.get("/health", raise_for_status=True):
                    break
            except aiohttp.ClientError:
                await asyncio.sleep(0.1)
        await round_of(1, 1)
        launch = time.perf_counter() - started
        print(name, f"answered after {launch:.1f} s", file=sys.stderr, flush=True)
        results = {}
        for width in (streams, 1):
            await round_of(width, count)
            results[width] = [await round_of(width, count) for _ in range(repeats)]
            print(name, width, *summary(results[width]), file=sys.stderr, flush=True)
    return launch, results


def summary(rounds):
    rates = [
        sum(len(times) for *_, times in answers)
        / (max(times[-1] for *_, times in answers) - min(asked for _, asked, _ in answers))
        for answers in rounds
    ]
    answers = [answer for answers in rounds for answer in answers]
    firsts = [1000 * (times[0] - asked) for _, asked, times in answers]
    gaps = [1000 * gap for *_, times in answers for gap in map(float.__sub__, times[1:], times)]
    return (
        f"{statistics.median(rates):.0f} ({min(rates):.0f}-{max(rates):.0f})",
        f"{statistics.median(firsts):.0f}",
        f"{statistics.median(gaps):.1f}",
        f"{statistics.quantiles(gaps, n=100)[-1]:.1f}",
    )


def compare(source, shards, options, streams=STREAMS, count=NEW_TOKENS):
    peer = [*TRANSFORMERS, source, "--continuous-batching"]
    contenders = {
        OURS: [*SHARDPREP, "serve", shards, "--replicas", 1, "--name", source],
        "transformers serve": peer,
        "transformers serve, with graphs": [*peer, "--cb-use-cuda-graph"],
    }
    rows, texts = [], {}
    for label, command in contenders.items():
        if re.search(options.only, label):
            set_cache(shards if label == OURS else source, "warm")
            with running(command) as (process, url):
                measuring = measure(process, url, str(source), options.repeats, streams, count)
                launch, results = asyncio.run(measuring)
            rows += [[label, f"{launch:.0f}", n, *summary(each)] for n, each in results.items()]
            texts[label] = [words for each in results.values() for words, *_ in each[-1]]
    header = ["Server", "Launch to first token, s", "Streams", "Tokens a second"]
    header += ["First token, ms", "Between tokens, ms", "99th percentile"]
    print_table(f"{PROMPT_TOKENS} tokens in and {count} out, greedy", header, rows)
    check_tokens(source, texts)


@torch.no_grad()
def check_tokens(source, texts):
    """How often a token is not plain transformers' choice in float32, given the answer so far.

    Random weights have many near ties, so the yardstick is plain transformers in bfloat16.
    """
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    model = model.cuda() if torch.cuda.is_available() else model
    tokens = {
        label: torch.tensor([[int(word[1:]) for word in words] for words in each]).to(model.device)
        for label, each in texts.items()
    }
    rounded = {label: _choices(model, ids) for label, ids in tokens.items()}
    model.float()
    rows, wrong = [], []
    for label, ids in tokens.items():
        exact = _choices(model, ids)
        served = (ids[:, PROMPT_TOKENS:] != exact).float().mean().item()
        plain = (rounded[label] != exact).float().mean().item()
        rows.append([label, f"{served:.1%}", f"{plain:.1%}"])
        if served > 1.25 * plain:
            wrong.append(label)
    print_table("Tokens that are not float32's", ["", "Served", "Plain bfloat16"], rows)
    if wrong:
        sys.exit(f"{wrong} gave wrong tokens.")


def _choices(model, ids):
    return model(ids[:, :-1]).logits[:, PROMPT_TOKENS - 1 :].argmax(-1)


def main(options):
    if not torch.cuda.device_count():
        sys.exit("This benchmark needs a GPU.")
    layers = options.layers or 32
    source = make_model(options.work / f"llama-8b-words-{layers}", layers)
    compare(source, shardprep.split(source, 1, f"{source}-tp1"), options)
