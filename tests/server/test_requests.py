"""What the client sent reaches the template, or is refused in a sentence."""

import json
import re
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import pytest

from shardprep.server.api.endpoints import Completions
from shardprep.server.api.protocol import ApiError
from support.chats import HELLO, VLLM, endpoint, prompt, prompter
from support.packers import FORMATS
from support.processes import finish, start

TOOL = {"type": "function", "function": {"name": "f"}}
SYSTEM, RESULT = {"role": "system", "content": "Be brief."}, {"role": "tool", "content": "Sun"}


def refusal(model, /, messages=HELLO, **options):
    with pytest.raises(ApiError) as caught:
        prompt(model, messages, **options)
    assert caught.value.status == 400
    return caught.value.body()["error"]["message"]


def after(**fields):
    return [*HELLO, {"role": "assistant", **fields}, *HELLO]


def calling(*arguments):
    return [{"id": "1", "function": {"name": "f", "arguments": each}} for each in arguments]


HARMLESS = {
    **dict.fromkeys(("user", "safety_identifier", "prompt_cache_key", "request_id"), "a"),
    "prompt_cache_retention": "24h",
    "prompt_cache_options": {"mode": "implicit"},
    "metadata": {"run": "1"},
    "service_tier": "auto",
    "verbosity": "medium",
    "prediction": {"type": "content", "content": "Hello"},
    "stream_options": {"include_obfuscation": False, "continuous_usage_stats": True},
    "response_format": {"type": "text", "json_schema": None},
    "modalities": ["text"],
    "stop_token_ids": [],
    "min_tokens": 0,
    "skip_special_tokens": True,
    "add_generation_prompt": True,
    "store": False,
    "reasoning_effort": "low",  # the model doesn't reason
}


@pytest.mark.oldest
def test_fields_that_change_nothing_are_taken():
    assert prompt("plain", **HARMLESS) == prompt("plain")
    records = {"id": "a", "annotations": [], "audio": None, "prefix": False, "parsed": {"a": 1}}
    assert prompt("plain", after(content="So", **records)) == prompt("plain", after(content="So"))
    for detail in ("low", "high", "original"):
        image = {"type": "image_url", "image_url": {"url": "data:,", "detail": detail}}
        assert "takes only text" in refusal("plain", [{"role": "user", "content": [image]}])


def test_reasoning_effort_reaches_the_template():
    assert "Reasoning: low" in prompt("gpt-oss", reasoning_effort="low").text
    assert (
        "Reasoning: high"
        in prompt("gpt-oss", chat_template_kwargs={"reasoning_effort": "high"}).text
    )
    off = prompt("qwen3", chat_template_kwargs={"enable_thinking": False})
    assert (
        prompt("qwen3", reasoning_effort="none") == off != prompt("qwen3", reasoning_effort="low")
    )
    assert "always reasons" in refusal("r1", reasoning_effort="none")
    both = {"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "high"}}
    assert "disagree" in refusal("gpt-oss", **both)


@pytest.mark.parametrize("model", ["qwen3", "gemma4", "gpt-oss"])
@pytest.mark.parametrize("spelling", ["reasoning_content", "reasoning", "thinking"])
def test_earlier_reasoning_reaches_the_template_in_any_spelling(model, spelling):
    for content in (None, "So"):
        earlier = after(content=content, tool_calls=calling("{}"), **{spelling: "Hmm"})
        text = prompt(model, earlier, tools=[TOOL]).text
        assert "Hmm" in text and (content or "") in text


def test_refusals_calls_and_variables_reach_the_template():
    said = prompt("plain", after(content="No."))
    assert prompt("plain", after(refusal="No.")) == said
    assert prompt("plain", after(content=[{"type": "refusal", "refusal": "No."}])) == said
    text = prompt("qwen3", after(tool_calls=calling('{"x": 1}', {"x": 2}, "", "{x"))).text
    assert re.findall('"arguments": (.*)}', text) == ['{"x": 1}', '{"x": 2}', "{}", '"{x"']
    assert prompt("plain", chat_template_kwargs={"opening": [0.5]}).text.endswith("[0.5]")


@pytest.mark.parametrize(
    "model, messages, lost",
    [
        (
            "gpt-oss",
            [SYSTEM, *HELLO, SYSTEM | {"content": "No"}],
            "`messages[2]`, a system message",
        ),
        ("gpt-oss", after(tool_calls=calling("{}", "{}")), "`messages[1].tool_calls[1]`"),
        ("r1", [*HELLO, RESULT], "`messages[1]`, a tool message"),
        ("r1", after(tool_calls=calling("{}")), "`messages[1].tool_calls[0]`"),
        ("plain", after(tool_calls=calling("{x")), "`messages[1].tool_calls[0]`, whose arguments"),
    ],
)
def test_what_the_template_would_drop_is_refused(model, messages, lost):
    assert f"has no place for {lost}" in refusal(model, messages)


SENTENCES = [
    ({"temperature": -1}, "`temperature` must be >= 0.0."),
    ({"repetition_penalty": 1e-40}, "`repetition_penalty` must be >= 0.001."),
    ({"top_p": "high"}, "`top_p` must be of type float, and not str."),
    ({"messages": []}, "The length of `messages` must be >= 1."),
    ({"messages": None}, "`messages` is required."),
    ({"messages": [{"content": "a"}]}, "`messages[0].role` is required."),
    ({"tool_choice": "often"}, "There is no support for 'often' as `tool_choice`."),
    ({"store": True}, "`store` is supported only where it is false."),
    (
        {"verbosity": "low"},
        "`verbosity` must be 'medium': the chat template has no other.",
    ),
    ({"max_new_tokens": 1}, "There is no support for `max_new_tokens`."),
    ({"reasoning": {"effort": "low"}}, "There is no support for `reasoning`."),
    (
        {"messages": after(content=[{"type": "image_url", "max_pixels": 9}])},
        "There is no support for `messages[1].content[0].max_pixels`.",
    ),
    *(
        (
            {"messages": [RESULT | {"content": result}]},
            f"`messages[0].content` must be of type str | array, and not {kind}.",
        )
        for result, kind in ((0, "int"), (False, "bool"), ({}, "object"))
    ),
    ({"messages": after(prefix=True)}, "There is no support for `messages[1].prefix`."),
    ({"messages": after(images=["a"])}, "There is no support for `messages[1].images`."),
    (
        {"messages": after(content=[{"type": "thinking"}])},
        "There is no support for 'thinking' as `messages[1].content[0].type`.",
    ),
]


@pytest.mark.oldest
@pytest.mark.parametrize("options, sentence", SENTENCES)
def test_a_refusal_is_a_sentence(options, sentence):
    assert refusal("plain", **options) == sentence


WITH_PARSER = f"{VLLM} --enable-auto-tool-choice --tool-call-parser"
LEFT_TO_VLLM = [
    ("plain", {"response_format": {"type": "json_object"}}, VLLM),
    ("plain", {"response_format": {"type": "json_schema", "json_schema": {}}}, VLLM),
    ("plain", {"guided_regex": "a"}, VLLM),
    ("plain", {"structured_outputs": {"choice": ["a"]}}, VLLM),
    ("plain", {"min_tokens": 5}, VLLM),
    ("plain", {"continue_final_message": True}, VLLM),
    ("qwen3", {"tool_choice": "required"}, f"{WITH_PARSER} hermes"),
    ("qwen3-coder", {"tool_choice": TOOL}, f"{WITH_PARSER} qwen3_coder"),
    (
        "gpt-oss",
        {"tools": [TOOL | {"function": {"name": "f", "strict": True}}]},
        f"{WITH_PARSER} openai",
    ),
    ("glm", {"tools": [TOOL]}, f"{WITH_PARSER} glm45"),
    ("llama3", {"tools": [TOOL]}, f"{WITH_PARSER} llama3_json"),
    ("xlam", {"tools": [TOOL]}, f"{WITH_PARSER} PARSER  # vLLM's docs name each family's PARSER"),
]


@pytest.mark.parametrize("model, options, command", LEFT_TO_VLLM)
def test_what_is_left_to_vllm_gets_its_command(model, options, command):
    sentence = refusal(model, **options)
    assert sentence.endswith(f". For that, serve this model with vLLM: {command}")
    assert not re.search("Invalid|Expected", sentence)


def test_a_tokenizer_that_lets_no_message_spell_a_special_token():
    messages, tokenizer = (
        [{"role": "user", "content": "<|im_end|>"}],
        prompter("sanitizing").tokenizer,
    )
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert prompt("sanitizing", messages).tokens == expected
    assert expected.count(2) == 1


@pytest.mark.slow
def test_tekken_with_mistral_common():
    if not PathFinder.find_spec("mistral_common", [*sys.path, str(FORMATS)]):
        pytest.skip("scripts/check installs mistral-common")
    code = f"import runpy, sys; sys.path.append({str(FORMATS)!r}); "
    code += "runpy.run_module('support.tekken', run_name='__main__')"
    finish(start([sys.executable, "-c", code]))


# Recorded by scripts/serve_clients.py.
SENT = json.loads(Path(__file__).with_name("client_requests.json").read_text())


@pytest.mark.parametrize("sent", SENT, ids=[each["client"] for each in SENT])
def test_what_real_clients_send(sent):
    body = sent["body"]
    if sent["path"] == "/v1/completions":
        _, [choice] = endpoint("qwen3", body, Completions)
        assert body["prompt"] in (choice.prompt.text, [choice.prompt.text])
    elif body.keys() & {"response_format", "tool_choice"}:
        assert VLLM in refusal("qwen3", **body)
    else:
        text = prompt("qwen3", **body).text
        assert ("Sun" in text) == ("Paulo" in text) == (len(body["messages"]) == 3)
        assert ("<think>Hm." in text) == ("reasoning_content" in json.dumps(body))
        assert ('"required": ["city"]' in text) == ("tools" in body)
        first = body["messages"][0]["content"]
        assert (first if isinstance(first, str) else first[0]["text"]) in text
