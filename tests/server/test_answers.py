"""What the model wrote reaches the client unchanged, in the right field, streamed or not."""

import json
import random
import tracemalloc
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest

from shardprep.server.api.parsing import Call, Parser, Reasoning
from support.chats import answer, prompt, prompter

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "on": {"type": "boolean"},
    "names": {"type": "array"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "place": {"$ref": "#/$defs/Place"},
    "level": {"enum": [1, 2]},
}
SCHEMA = {"properties": PROPERTIES, "$defs": {"Place": {"type": "object", "$ref": "#/$defs/Place"}}}
TOOLS = [{"type": "function", "function": {"name": "edit", "parameters": SCHEMA}}]
EXACT = '{"ratio": 1.10, "count":"007", "text": "é\\u00e9", "big": 1e400}'
MARKERS = '</tool_call> <tool_call|> </function> </parameter> </think> \\" <think> {a: None}'


def as_json(arguments, name="edit"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def as_xml(padding="\n", **arguments):
    values = (f"<parameter={k}>{padding}{v}{padding}</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function=edit>\n{''.join(values)}</function>\n</tool_call>"


def edit(**arguments):
    return "edit", json.dumps(arguments, ensure_ascii=False)


THOUGHT = "<|channel|>analysis<|message|>A sum.<|end|><|start|>assistant"
TO_EDIT = "<|channel|>commentary to=functions.edit <|constrain|>json<|message|>"
TYPED = {"text": "007", "count": 7, "on": True, "names": ["a"], "maybe": None, "level": 2}
TYPED |= {"place": {"x": 1}}
QUOTED = json.dumps(f" {MARKERS}\n")
CALL, QUOTE = as_json('{"count": 1}'), '<|"|>'

# The model, what it writes, and the reasoning, content and calls in that.
WRITTEN = {
    "json": (
        "qwen3",
        f"<think>\nHm\n</think>\n\nSo.\n{CALL}\n{CALL}\n",
        ("\nHm\n", "\n\nSo.", [edit(count=1)] * 2),
    ),
    "json as spelled": ("qwen2.5", as_json(EXACT), ("", "", [("edit", EXACT)])),
    "json of another type": ("hermes", f"{CALL} Done.", ("", " Done.", [edit(count=1)])),
    "json with markers": (
        "qwen3",
        as_json(json.dumps({"text": MARKERS})) + CALL,
        ("", "", [edit(text=MARKERS), edit(count=1)]),
    ),
    "json in a string": ("qwen3", as_json('"{\\"count\\": 1}"'), ("", "", [edit(count=1)])),
    "json without arguments": (
        "qwen3",
        '<tool_call>{"name": "edit"}</tool_call>',
        ("", "", [edit()]),
    ),
    "json left open": ("qwen3", CALL.removesuffix("</tool_call>"), ("", "", [edit(count=1)])),
    "a good call after a bad": (
        "qwen3",
        as_json("{") + CALL,
        ("", as_json("{"), [edit(count=1)]),
    ),
    "a call that is only considered": ("qwen3", f"<think>{CALL}</think>No.", (CALL, "No.", [])),
    "indentation": (
        "qwen3.5",
        "Hm\n</think>\n\n" + as_xml(text="    return 1\n"),
        ("Hm\n", "", [edit(text="    return 1\n")]),
    ),
    "coder": (
        "qwen3-coder",
        f"So.\n\n{as_xml(text='pass')}\n{as_xml()}",
        ("", "So.", [edit(text="pass"), edit()]),
    ),
    "xml types": (
        "qwen3-coder",
        as_xml(**TYPED | {"place": '{"x": 1}'}),
        ("", "", [edit(**TYPED)]),
    ),
    "xml as spelled": (
        "qwen3-coder",
        as_xml(ratio="1.10", maybe="12", other="true", on=""),
        ("", "", [("edit", '{"ratio": 1.10, "maybe": "12", "other": "true", "on": ""}')]),
    ),
    "xml with markers": ("qwen3-coder", as_xml(text=MARKERS), ("", "", [edit(text=MARKERS)])),
    "xml without its first tag": (
        "qwen3-coder",
        as_xml(count=1).removeprefix("<tool_call>\n"),
        ("", "", [edit(count=1)]),
    ),
    "xml without padding": ("mimo", as_xml("", text="\na\n"), ("", "", [edit(text="\na\n")])),
    "gemma": (
        "gemma4",
        f"<|channel>thought\nHm\n<channel|>So.<|tool_call>call:to-do{{a-b:1.10,c:[{{d:None}}],"
        f"text:{QUOTE} {MARKERS}\n{QUOTE}}}<tool_call|>",
        (
            "Hm\n",
            "So.",
            [("to-do", '{"a-b":1.10,"c":[{"d":null}],"text":' + QUOTED + "}")],
        ),
    ),
    "channels": (
        "gpt-oss",
        f"{THOUGHT}<|channel|>final<|message|> 2 < 4, to=x.\n",
        ("A sum.", " 2 < 4, to=x.\n", []),
    ),
    "a recipient after the channel": (
        "gpt-oss",
        f"{THOUGHT}<|channel|>commentary<|message|>So.<|end|><|start|>assistant{TO_EDIT}{EXACT}<|call|>",
        ("A sum.", "So.", [("edit", EXACT)]),
    ),
    "a recipient before the channel": (
        "gpt-oss",
        " to=functions.edit<|channel|>commentary json<|message|>{}",
        ("", "", [edit()]),
    ),
    "a call in the analysis channel": (
        "gpt-oss",
        f"{THOUGHT}<|channel|>analysis to=functions.edit code<|message|>{{}}",
        ("A sum.", "", [edit()]),
    ),
    "a channel left open": (
        "gpt-oss",
        "<|channel|>analysis<|message|>Hm<|channel|>final<|message|>So.",
        ("Hm", "So.", []),
    ),
    "opened by the prompt": ("r1", "Hm</think>1 < 2 ", ("Hm", "1 < 2 ", [])),
    "glm": ("glm", "\n<think>Hm</think>\nSo.", ("Hm", "\nSo.", [])),
    "magistral": ("magistral", "[THINK]Hm[/THINK]So.", ("Hm", "So.", [])),
    "apertus": ("apertus", "<|inner_prefix|>Hm<|inner_suffix|>So.", ("Hm", "So.", [])),
    "command": (
        "command",
        "<|START_THINKING|>Hm<|END_THINKING|><|START_RESPONSE|>So.<|END_RESPONSE|>",
        ("Hm", "So.", []),
    ),
    "seed": ("seed", "<seed:think>Hm</seed:think>So.", ("Hm", "So.", [])),
    "the tokenizer's own": (
        "own",
        '((Hm))So.@edit:{"text": "é"}; <done>',
        ("Hm", "So.", [edit(text="é")]),
    ),
}
STAYS_TEXT = [
    ("qwen3", "Write <think> and </think>, or <tool_call> and </tool_call>.  \n"),
    ("qwen3", as_json("[1]") + " and more"),
    ("qwen3", CALL.replace("arguments", "parameters")),
    ("qwen3-coder", as_xml(count=1).replace("</function>", "")),
    ("qwen3-coder", as_xml(count=1, on=2).replace("=on", "=count")),
    ("gpt-oss", TO_EDIT + "{no"),
    ("gpt-oss", "No channel."),
    ("own", "@edit:{;"),
]
WRITTEN |= {f"text {n}": (m, text, ("", text, [])) for n, (m, text) in enumerate(STAYS_TEXT)}
every_answer = pytest.mark.parametrize("model, text, expected", WRITTEN.values(), ids=WRITTEN)


@pytest.mark.oldest
@every_answer
def test_each_part_is_in_its_field(model, text, expected):
    tools = [] if model in ("r1", "glm", "magistral", "seed", "apertus", "command") else TOOLS
    assert answer(model, text, tools=tools) == (*expected, "tool_calls" if expected[2] else "stop")


def parsed(parser, chunks):
    pieces = [piece for chunk in chunks[:-1] for piece in parser.feed(chunk, None)]
    pieces += parser.feed(chunks[-1], "stop")
    return (
        "".join(piece.text for piece in pieces if isinstance(piece, Reasoning)),
        "".join(piece for piece in pieces if isinstance(piece, str)),
        [(piece.name, piece.arguments) for piece in pieces if isinstance(piece, Call)],
    )


@every_answer
def test_wherever_the_chunks_break(model, text, expected):
    markup, chance, places = prompter(model).markup, random.Random(0), range(len(text) + 1)
    opening = markup.opening(prompt(model).text)
    several = (sorted(chance.choices(places, k=len(text) // 4)) for _ in range(30))
    for cuts in (places, *([place] for place in places), *several):
        chunks = [text[start:end] for start, end in pairwise([0, *cuts, None])]
        assert parsed(Parser(markup, opening, TOOLS), chunks) == expected, chunks


@pytest.mark.parametrize("model", ["qwen3", "qwen3-coder", "gpt-oss", "gemma4", "own"])
def test_a_token_costs_the_same_however_long_the_answer(model):
    searched = []

    def watched(pattern):
        def search(text, *arguments, **options):
            searched.append(len(text))
            return pattern.search(text, *arguments, **options)

        return SimpleNamespace(search=search)

    markup = prompter(model).markup
    regions = [replace(r, open=watched(r.open), close=watched(r.close)) for r in markup.regions]
    for start in ("", "<think>", CALL[:45], as_xml(text="")[:45], TO_EDIT, "<|tool_call>", "@a:"):
        chunks = [start, *[" " * 20] * 100, *["</tool_call>a"] * 100]
        parsed(Parser(replace(markup, regions=regions), "", TOOLS), chunks)
    assert max(searched) < 300


@pytest.mark.parametrize("key", ["const", "type", "$ref"])
def test_a_call_costs_the_same_however_large_its_schema(key):
    large = {key: "#/integer" * 10**6}
    schema = {"properties": {"count": {"anyOf": [large, {"type": "integer"}]}}}
    tools = [{"function": {"name": "edit", "parameters": schema}}]
    parser = Parser(prompter("qwen3-coder").markup, "", tools)
    tracemalloc.start()
    try:
        assert parsed(parser, [as_xml(count=1)])[2] == [edit(count=1)]
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


def test_a_call_that_is_cut_short_or_that_nobody_offered_is_content():
    for model, text in (("qwen3", CALL), ("qwen3-coder", as_xml(count=1, text="a"))):
        assert answer(model, text) == ("", text, [], "stop")
        for most in range(1, len(text), 5):
            cut = answer(model, text, tools=TOOLS, max_tokens=most)
            assert cut == ("", text[:most], [], "length")


def test_a_header_that_is_cut_short_is_no_content():
    count = len(prompter("gpt-oss").tokenizer.encode(THOUGHT))
    for most in range(count - 10, count + 7):
        cut = answer("gpt-oss", f"{THOUGHT}<|channel|>final<|message|>Four.", max_tokens=most)
        assert cut == ("A sum.", "", [], "length")


def test_a_call_ends_the_turn_though_the_models_settings_do_not_say_so():
    assert answer("gpt-oss", f"{TO_EDIT}{{}}<|call|>More", tools=TOOLS)[1:3] == ("", [edit()])


def test_an_end_token_that_is_ignored_is_not_shown():
    assert answer("qwen3", "a<|im_end|>b", ignore_eos=True) == ("", "ab", [], "length")


def test_stops_apply_to_the_content():
    text, thought = "<think>\nThe Question: a sum.\n</think>\n\nFour.", "\nThe Question: a sum.\n"
    for stop in ("Question:", "\n", "\n\n", "think"):
        whole = answer("qwen3", f"{text}{stop}More", stop=stop)
        assert whole == (thought, "\n\nFour.", [], "stop")
    channels = f"{THOUGHT}<|channel|>final<|message|>Four. A sum."
    assert answer("gpt-oss", channels, stop=["sum", "final"])[:2] == ("A sum.", "Four. A ")
    called = answer("qwen3", f"A co{CALL}", stop="count", tools=TOOLS)
    assert called == ("", "A co", [edit(count=1)], "tool_calls")
    assert answer("qwen3", f"A count{CALL}", stop="count", tools=TOOLS) == ("", "A ", [], "stop")
