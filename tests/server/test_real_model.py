"""SmolLM2 at tp=2 with two replicas, under 32 requests at once."""

import asyncio

import pytest
import torch
import transformers

import shardprep
from support.serving import Server

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Name a colour.", "2 + 2?", "Translate 'café ☕' to German.", "Why is the sky blue?"]


def chat_of(number):
    filler = "Be brief. " * (number % 7 * (number % 3))
    return [
        {"role": "system", "content": f"You are helper {number}. {filler}"},
        {"role": "user", "content": QUESTIONS[number % 4]},
    ]


async def ask(client, number, count):
    options = {"model": "model", "temperature": 0, "max_tokens": count, "messages": chat_of(number)}
    if number // 4 % 2:
        return (await client.chat.completions.create(**options)).choices[0].message.content
    chunks = await client.chat.completions.create(stream=True, **options)
    return "".join([chunk.choices[0].delta.content async for chunk in chunks])


async def ask_all(server, counts):
    async with server.client("AsyncOpenAI") as client:
        return await asyncio.gather(*(ask(client, *both) for both in enumerate(counts)))


@pytest.mark.downloads
def test_32_concurrent_chats_get_plain_transformers_text(tmp_path):
    counts = [3 + number * 5 % 11 for number in range(32)]
    shards = shardprep.split(SMOL, 2, tmp_path / "shards", dtype="float32", download=True)
    with Server(shards, "--replicas", 2, "--cache-tokens", 4096) as server:
        assert server.ready().log.count("continuous batching") == 2
        answers = asyncio.run(ask_all(server, counts))
        assert all(server.metric("generated_tokens_total", replica=r) > 50 for r in "01")

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    plain = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
    inputs = tokenizer.apply_chat_template(list(map(chat_of, range(32))), **options)
    made = plain.generate(**inputs, max_new_tokens=max(counts), do_sample=False)
    rows = made[:, inputs["input_ids"].shape[1] :]
    expected = [row[:count] for row, count in zip(rows, counts, strict=True)]
    assert answers == tokenizer.batch_decode(expected, skip_special_tokens=True)
