"""What a client can make a server hold, unnoticed by the others, and what its operator sees."""

import json
import re
import select
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import torch

import shardprep
from shardprep.commands.serve import serve
from support.models import random_model
from support.serving import CHAT_ML, RiggedServer, answer_on, byte_tokenizer, until

CHAT, OVERFLOWS = "/v1/chat/completions", 450  # a token whose embedding is NaN
ENDLESS = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "logit_bias": {OVERFLOWS: -100}}
FOR_EVER = (
    "{% if messages[0].content == 'slow' %}{% for a in range(99999) %}{% for b in range(99999) %}"
    "{% endfor %}{% endfor %}{% endif %}"
)


@pytest.fixture(scope="module")
def rigged(tmp_path_factory):
    import peft

    folder = tmp_path_factory.mktemp("bounds")
    model = random_model("llama", max_position_embeddings=8192, tie_word_embeddings=False)
    with torch.no_grad():
        model.model.embed_tokens.weight[OVERFLOWS] = torch.nan
    model.save_pretrained(folder / "base")
    (tokenizer := byte_tokenizer()).chat_template = FOR_EVER + CHAT_ML
    tokenizer.save_pretrained(folder / "base")
    settings = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(model, settings).save_pretrained(folder / "lora")
    shards = shardprep.split(folder / "base", 1, folder / "shards", adapter=folder / "lora")
    env = {"SHARDPREP_MAX_MODEL_LEN": 4096}
    with RiggedServer(shards, env=env, SPARE_CONNECTIONS=44) as server:
        yield server.ready()


@pytest.fixture
def server(rigged):
    """Every test must leave it holding nothing."""
    yield rigged
    until(lambda: rigged.is_idle() and not rigged.metric("held_bytes"))
    assert "Traceback" not in rigged.log and "has failed" not in rigged.log


def serves_others(server):
    hello = {"temperature": 0, "logit_bias": {OVERFLOWS: -100}}
    hello |= {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    return answer_on(server.send(hello, CHAT))[0] == server.request("/health")[0] == 200


def is_dropped(client):
    """Reads to the end, and fails at the socket's time-out if there is none."""
    with client, suppress(ConnectionError):
        while client.recv(2**20):
            pass
    return True


def peak_bytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


def test_a_stream_that_is_never_read_keeps_no_place_and_is_dropped(server):
    asked = {"prompt": "a" * 64, "n": 256, "echo": True, "logprobs": 20, "max_tokens": 1}
    made = server.metric("generated_tokens_total")
    with server.limits(UNREAD_SECONDS=10**6), server.send(asked | {"stream": True}):
        until(lambda: server.metric("generated_tokens_total") == made + 256)
        assert serves_others(server) and server.metric("held_bytes") > 10**6
    until(lambda: not server.metric("held_bytes"))
    for stream in (True, False):
        gone = server.metric("responses_total")
        with server.limits(UNREAD_SECONDS=1), server.send(asked | {"n": 48, "stream": stream}):
            until(lambda gone=gone: server.metric("responses_total") > gone)


def test_one_request_takes_only_half_of_a_step(server):
    with server.send(ENDLESS | {"n": 256}):
        until(lambda: server.metric("replica_sequences") >= 64)
        assert serves_others(server) and server.metric("places_taken") == 64
    status, whole = answer_on(server.send({"prompt": "a", "n": 70, "max_tokens": 1}))
    assert status == 200 and [choice["index"] for choice in whole["choices"]] == [*range(70)]


def test_connections_that_send_nothing_or_too_little_are_dropped(server):
    with server.limits(HEADERS_SECONDS=1, IDLE_SECONDS=10**6):
        silent, slow = server.connect(), server.connect()
        with pytest.raises(ConnectionError):
            for byte in b"GET /health HTTP/1.1\r\nName: " + b"a" * 1200:
                slow.send(bytes([byte]))
                select.select([slow], [], [], 0.1)
        assert is_dropped(silent) and is_dropped(slow)
    with server.limits(IDLE_SECONDS=1), server.connect() as idle:
        idle.settimeout(60)  # before uvicorn's own 75 s
        idle.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
        assert idle.recv(12) == b"HTTP/1.1 200" and is_dropped(idle)


def test_a_body_that_stops_or_trickles_gets_408(server):
    with server.limits(BODY_SECONDS=1):
        stopped, trickling = (
            server.send(b" " * 10**7, length=10**7 + 1),
            server.send(b"{", length=999),
        )
        with suppress(ConnectionError):
            while not select.select([trickling], [], [], 0.1)[0]:
                trickling.send(b" ")
        assert answer_on(stopped)[0] == 408
        assert is_dropped(trickling)
    until(lambda: server.metric("responses_total", status="408") == 2)


def test_hoarded_connections_make_room_and_a_running_request_keeps_its_own(server):
    with ExitStack() as held, server.limits(HEADERS_SECONDS=10**6):
        running = held.enter_context(server.send(ENDLESS | {"n": 8}))
        until(lambda: server.metric("places_taken"))
        hoard = [held.enter_context(server.connect()) for _ in range(350)]
        assert serves_others(server) and is_dropped(hoard[0])
        assert server.metric("connections") <= 256 + 44
        assert not select.select([running], [], [], 0)[0]


def test_many_large_bodies_at_once_share_one_bound(server):
    with ExitStack() as held, server.limits(HELD_BYTES=3_500_000, BODY_SECONDS=10**6):
        clients = [held.enter_context(server.send(b" " * 10**6, length=10**7)) for _ in range(8)]
        until(lambda: len(select.select(clients, [], [], 0)[0]) >= 5)
        assert server.metric("held_bytes") <= 3_500_000 and serves_others(server)
        status, body = answer_on(select.select(clients, [], [], 0)[0][0])
        assert (status, body["error"]["code"]) == (429, "memory_full")


@pytest.mark.parametrize("item", [b"[],", b"0,", b"["], ids=["lists", "numbers", "depth"])
def test_a_body_of_millions_of_values_is_refused_before_it_is_parsed(server, item):
    before, body = peak_bytes(server), b'{"prompt":[' + item * 6_600_000 + b"0]}"
    status, error = answer_on(server.send(body))
    assert status == 413 and "commas" in error["error"]["message"]
    assert peak_bytes(server) - before < 10**8


def test_values_that_are_escaped_in_a_calls_arguments_count_too(server):
    call = {"function": {"name": "f", "arguments": '{"a": [LISTS[]]}'}}
    body = json.dumps({"messages": [{"role": "assistant", "tool_calls": [call]}]})
    body = body.replace("LISTS", r"\u005B]\u002c" * 1_500_000)
    status, error = answer_on(server.send(body.encode(), CHAT))
    assert status == 413 and "brackets" in error["error"]["message"]


@pytest.mark.parametrize(
    ("start", "item", "count", "end", "cause"),
    [
        (b"[", b"1000,", 1_900_000, b"1]", "at least 1900001 tokens"),
        (b"[[1],[", b"1000,", 1_900_000, b"1]]", "maximum context length"),
        (b"[", b'"ab",', 1_900_000, b'"a"]', "1900001 prompts; the most is 256"),
        (b"[", b"[1000,1000,1000,1000],", 240_000, b"[1]]", "240001 prompts; the most is 256"),
    ],
    ids=["tokens", "tokens in a list", "texts", "lists"],
)
def test_too_many_prompts_or_tokens_never_become_objects(server, start, item, count, end, cause):
    body = b'{"prompt":' + start + item * count + end + b"}"
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # which resets its peak
    before = peak_bytes(server)
    status, error = answer_on(server.send(body))
    assert peak_bytes(server) - before < 4 * len(body)
    assert status == 400 and cause in error["error"]["message"]


@pytest.mark.parametrize("prompt", [[5] * 4096, [[5] * 4096] * 2, ['"[,\\' * 6] * 256, ',"' * 2048])
def test_prompts_at_the_limits_are_not_counted_as_more(server, prompt):
    asked = {"prompt": prompt, "max_tokens": 0, "user": '",[' * 9000}
    assert answer_on(server.send(asked))[0] == 200


def test_a_small_request_for_a_huge_answer(server):
    asked = {"prompt": "a" * 2000, "n": 48, "echo": True, "logprobs": 20, "max_tokens": 0}
    with server.limits(HELD_BYTES=10**6):  # it is refused before it competes for memory
        status, body = answer_on(server.send(asked))
    assert status == 400 and "256 MB" in body["error"]["message"]
    with server.limits(REQUEST_BYTES=10**5):  # and one that only turns out to be huge
        assert answer_on(server.send(ENDLESS | {"logprobs": 20}))[0] == 400
        stream = json.dumps(ENDLESS | {"max_tokens": 200, "logprobs": 0, "stream": True})
        assert server.request("/v1/completions", stream.encode())[1].endswith(b"[DONE]\n\n")


def test_slow_templates_delay_no_other_request_and_are_interrupted(server):
    slow = {"messages": [{"role": "user", "content": "slow"}]}
    with server.limits(PREPARING_SECONDS=1):
        status, body = answer_on(server.send(slow, CHAT))
    assert status == 400 and "took over 1 s" in body["error"]["message"]
    with ExitStack() as held, server.limits(PREPARING_SECONDS=10**6):
        clients = [held.enter_context(server.send(slow, CHAT)) for _ in range(5)]
        until(lambda: server.metric("places_taken") == 5)
        until(lambda: answers_soon(server))
        assert not select.select(clients, [], [], 0)[0]
    until(server.is_idle)
    long = {"prompt": "a", "user": "u" * 2**21, "max_tokens": 1}  # which needs the slow lane
    assert answer_on(server.send(long))[0] == 200


def answers_soon(server):
    """On a machine that is busy enough, a quick request too may be taken for a slow one."""
    with server.send({"prompt": "a", "max_tokens": 1}) as client:
        return select.select([client], [], [], 10)[0] and answer_on(client)[0] == 200


@pytest.mark.parametrize("more", [{}, {"echo": True, "logprobs": 0, "max_tokens": 0}])
def test_a_prompt_that_gives_nan_gets_500_and_harms_no_other(server, more):
    client = server.client().completions
    seeded = {"model": "model", "prompt": "a", "max_tokens": 60, "temperature": 0}
    seeded |= {"logit_bias": {str(OVERFLOWS): -100}, "extra_body": {"ignore_eos": True}}
    expected, beside = client.create(**seeded), client.create(stream=True, **seeded)
    status, body = answer_on(server.send({"prompt": [5, OVERFLOWS, 6]} | more))
    assert status == 500 and "not numbers" in body["error"]["message"]
    assert "".join(chunk.choices[0].text for chunk in beside) == expected.choices[0].text
    assert client.create(**seeded).choices == expected.choices  # on the pages that it left


def test_each_request_logs_one_line_with_none_of_its_text(server):
    _, body = answer_on(server.send({"prompt": "secret", "user": "secret", "max_tokens": 1}))
    server.request("/secret?secret")
    server.wait_for("path=other status=404")
    [line] = [line for line in server.log.splitlines() if body["id"] in line]
    assert "client=127.0.0.1 path=/v1/completions status=200" in line
    assert "prompt_tokens=6 completion_tokens=1" in line
    assert "secret" not in server.log and "/health" not in server.log


def test_the_model_says_what_is_live(server):
    [model] = json.loads(server.request("/v1/models")[1])["data"]
    assert model["source"] == {"name": "base", "commit": None}
    assert model["shards"]["name"] == "shards" and model["dtype"] == "float32"
    assert [adapter["name"] for adapter in model["adapters"]] == ["lora"]
    assert model["max_model_len"] == 4096
    assert answer_on(server.send({"prompt": "a", "max_tokens": 4096}))[0] == 400


def test_every_option_can_come_from_the_environment(monkeypatch):
    given = {"shards": "s", "replicas": 2, "host": "h", "port": 1, "api_key": "k", "name": "n"}
    given |= {"max_requests": 3, "cache_tokens": 64, "max_model_len": 9, "tp": 4, "config": "c"}
    given |= {"dtype": "float16", "quantize": "int8", "revision": "r"}
    for name, value in (given | {"adapter": "a b", "no_verify": 1}).items():
        monkeypatch.setenv(f"SHARDPREP_{name.upper()}", str(value))
    assert serve.make_context("", []).params == given | {"adapter": ("a", "b"), "verify": False}
    monkeypatch.setenv("SHARDPREP_NO_VERIFY", "0")
    monkeypatch.setenv("SHARDPREP_PORT", "tcp://127.0.0.1:80")  # as Kubernetes sets it
    taken = serve.make_context("", ["--tp", "1"]).params
    assert (taken["verify"], taken["port"], taken["tp"]) == (True, 8000, 1)
    assert serve.make_context("", ["--no-verify"]).params["verify"] is False
