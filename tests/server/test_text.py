"""Text that arrives a token at a time is the text that it would be all at once."""

import json
import random

import pytest
import tokenizers
import transformers

from shardprep.server.api.choices import Detokenizer, Spelling, Stops
from shardprep.server.api.parsing import Call, Parser, Reasoning, response_template
from support.serving import byte_tokenizer

TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALL = '<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>'


def sentencepiece_like():
    """As Llama 2's: a word carries its space, the first loses it, and rare letters are bytes."""
    names = ["▁", "a", "b", "▁a", "▁b", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary, merges = {name: i for i, name in enumerate(names)}, [("▁", "a"), ("▁", "b")]
    words = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = tokenizers.decoders
    words.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words)


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_like])
def test_spaces_and_split_characters(make):
    tokenizer, prompt, answer = make(), "a b", " a é🙂  b 日本"
    before, tokens = tokenizer.encode(prompt), tokenizer.encode(prompt + answer)
    text, new = Detokenizer(tokenizer, before, keeps_special=False), tokens[len(before) :]
    assert "".join(text.add([token], False) for token in new) == answer
    assert b"".join(map(Spelling(tokenizer).bytes_of, new)) == answer.encode()
    assert (text.add(new[-3:-2], False), text.add([], True)) == ("", "\ufffd")
    assert Detokenizer(tokenizer, new[-5:], keeps_special=False).add(new[-3:], True) == "本"


def test_stop_strings_wherever_the_chunks_break():
    chance = random.Random(0)

    def letters(most):
        return "".join(chance.choices("abc", k=chance.randint(1, most)))

    for _ in range(2000):
        strings, chunks = [letters(5), letters(5)], [letters(3) for _ in range(5)]
        stops, shown, seen = Stops(strings), "", ""
        for index, chunk in enumerate(chunks):
            shown, seen = shown + stops.filter(chunk, index == 4), seen + chunk
            assert stops.was_found == any(string in seen for string in strings)
            if stops.was_found:
                break
        assert (
            shown
            == seen[
                : min((seen + string).index(string) if string in seen else 99 for string in strings)
            ]
        )


def parsed(text, tools=TOOLS, opening="", family="qwen3", turn="<|im_start|>assistant\n"):
    tokenizer = byte_tokenizer()
    parser = Parser(tokenizer, response_template(tokenizer, family), turn + opening, tools)
    pieces = [p for at, letter in enumerate(text, 1) for p in parser.feed(letter, at == len(text))]
    return (
        "".join(piece.text for piece in pieces if isinstance(piece, Reasoning)),
        "".join(piece for piece in pieces if isinstance(piece, str)),
        [(piece.name, json.loads(piece.arguments)) for piece in pieces if isinstance(piece, Call)],
    )


@pytest.mark.oldest
def test_reasoning_content_and_calls():
    assert parsed(f"<think>Hm</think>So{CALL}\n{CALL}") == ("Hm", "So", [("f", {"x": 1})] * 2)
    assert parsed("Hm</think>1 < 2", opening="<think>") == ("Hm", "1 < 2", [])


@pytest.mark.oldest
def test_the_markup_of_other_families():
    expected = "Hm", "So", [("f", {"x": "a, b"})]
    call = "<tool_call>\n<function=f>\n<parameter=x>\na, b\n</parameter>\n</function>\n</tool_call>"
    assert parsed(f"<think>Hm</think>So\n{call}<|im_end|>", family="qwen3_5_moe") == expected
    text = '<|channel>thought\nHm<channel|>So<|tool_call>call:f{x:<|"|>a, b<|"|>}<tool_call|><eos>'
    assert parsed(text, family="gemma4", turn="<|turn>model\n") == expected


def test_a_tokenizers_own_template_comes_first():
    tokenizer = byte_tokenizer()
    assert response_template(tokenizer, "llama") is None
    fields = {"thinking": {"open": "[", "close": "]"}, "content": {}}
    tokenizer.response_template = {"start_anchor": ":", "fields": fields}
    parser = Parser(tokenizer, response_template(tokenizer, "qwen3"), ":", [])
    assert parser.feed("[Hm]So", True) == [Reasoning("Hm"), "So"]


@pytest.mark.oldest
@pytest.mark.parametrize("text", [f"So{CALL[:30]}", "<tool_call>[1]</tool_call> and more"])
def test_a_call_that_cannot_be_parsed_stays_text(text):
    assert parsed(text) == ("", text, [])


def test_a_call_that_nobody_offered_stays_text():
    assert parsed(CALL, tools=[]) == ("", CALL, [])
