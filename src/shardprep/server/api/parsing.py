"""Tells an answer's reasoning and tool calls from its content, with the tokenizer's parser."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass
class Call:
    name: str
    arguments: str  # JSON


@dataclass
class Reasoning:
    text: str


Piece = str | Reasoning | Call


def _template(turn: list[str], end: str, thought: list[str], **call: Any) -> dict[str, Any]:
    """In the form of a tokenizer's `response_template`. `end` is a pattern."""
    is_named = "<name>" in call["open_pattern"]
    function = {"name": "{name}", "arguments": "{content}"} if is_named else "{content}"
    fields = {
        "content": {"close_pattern": end},
        "reasoning_content": {"open": thought[0], "close": thought[1]},
        "tool_calls": call | {"repeats": True, "transform": {"function": function}},
    }
    return {"start_anchor": turn, "fields": fields}


_QWEN_END = r"\s*<\|(?:im_end|endoftext|eot_id)\|>"  # white space before a marker is part of it
_CHAT_ML = ["<|im_start|>assistant\n"], _QWEN_END, ["<think>", "</think>"]
_QWEN = _template(*_CHAT_ML, open_pattern=r"\s*<tool_call>", close="</tool_call>", content="json")
_QWEN_3_5 = _template(
    *_CHAT_ML,
    open_pattern=r"\s*<tool_call>\s*<function=(?P<name>[^>\n]+)>",
    close_pattern=r"</function>\s*</tool_call>",
    content="xml-inline",
    content_args={"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\s*(?P<value>.*?)\s*</parameter>"},
)
_GEMMA_4 = _template(
    ["<|turn>model\n", "<tool_response|>"],
    r"<turn\|>|<\|tool_response>|<eos>",
    ["<|channel>thought\n", "<channel|>"],
    open_pattern=r"<\|tool_call>call:(?P<name>\w+)",
    close="<tool_call|>",
    content="json",
    content_args={"unquoted_keys": True, "string_delims": [['<|"|>'] * 2]},
)
# By the start of the model's type. The first that matches is taken.
_TEMPLATES = {"qwen3_5": _QWEN_3_5, "qwen2": _QWEN, "qwen3": _QWEN, "gemma4": _GEMMA_4}


def response_template(tokenizer: Any, model_type: str) -> dict[str, Any] | None:
    """The tokenizer's own, or ours for a family whose tokenizers were released with none."""
    ours = (template for start, template in _TEMPLATES.items() if model_type.startswith(start))
    return getattr(tokenizer, "response_template", None) or next(ours, None)


class Parser:
    """What can't be parsed, such as a call that `max_tokens` cut short, becomes content."""

    def __init__(
        self, tokenizer: Any, template: dict[str, Any], prompt: str, tools: list[dict[str, Any]]
    ) -> None:
        fields = {k: v for k, v in template["fields"].items() if tools or k != "tool_calls"}
        template = template | {"fields": fields}
        self._parser = tokenizer.get_response_parser(template, prefix=prompt, tools=tools or None)
        self._unparsed = ""  # the text since the last piece

    def feed(self, text: str, is_last: bool) -> list[Piece]:
        if self._parser is None:
            return [text]
        self._unparsed += text
        try:
            events = self._parser.feed(text) + (self._parser.finalize()[1] if is_last else [])
            pieces = list(_pieces(events))
        except (ValueError, KeyError, TypeError, RecursionError):
            self._parser = None
            return [self._unparsed]
        for piece in pieces:
            shown = piece if isinstance(piece, str) else getattr(piece, "text", "\0")
            _, found, rest = self._unparsed.partition(shown)
            self._unparsed = rest if found else ""
        return pieces


def _pieces(events: list[dict[str, Any]]) -> Iterator[Piece]:
    for event in events:
        match event:
            case {"type": "region_close", "field": "tool_calls", "value": value}:
                name, given = value["function"]["name"], value["function"]["arguments"]
                yield Call(str(name), given if isinstance(given, str) else json.dumps(given))
            case {"type": "region_chunk", "text": text} if text and not event.get("dirty"):
                if event["field"] == "content":
                    yield text
                elif event["field"] in ("reasoning_content", "reasoning", "thinking"):
                    yield Reasoning(text)
