"""Tells an answer's reasoning and tool calls from its content, with transformers' parser."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from transformers.cli.serving import utils as serving
from transformers.utils.chat_parsing import ResponseParser


@dataclass
class Call:
    name: str
    arguments: str  # JSON


@dataclass
class Reasoning:
    text: str


Piece = str | Reasoning | Call


def response_template(tokenizer: Any, model_type: str) -> dict[str, Any] | None:
    """The tokenizer's own, or the one that `transformers serve` has for the family."""
    config = SimpleNamespace(model_type=model_type)
    config.config = config  # older releases take a model, and newer ones its config
    template: dict[str, Any] | None = serving.get_response_template(tokenizer, config)
    return template


class Parser:
    """What can't be parsed, such as a call that `max_tokens` cut short, becomes content."""

    def __init__(self, template: dict[str, Any], prompt: str, tools: list[dict[str, Any]]) -> None:
        fields = {k: v for k, v in template["fields"].items() if tools or k != "tool_calls"}
        self._parser = ResponseParser(template | {"fields": fields}, prompt, tools=tools or None)
        self._unparsed = ""  # the text since the last piece

    def feed(self, text: str, is_last: bool) -> list[Piece]:
        if self._parser is None:
            return [text]
        self._unparsed += text
        try:
            events = self._parser.feed(text) + (self._parser.finalize()[1] if is_last else [])
            items = serving.response_events_to_chunks(events)
        except (ValueError, KeyError, TypeError, RecursionError):
            self._parser = None
            return [self._unparsed]
        for item in items:
            _, found, rest = self._unparsed.partition(item if isinstance(item, str) else "\0")
            self._unparsed = rest if found else ""
        return list(map(_piece, items))


def _piece(item: Any) -> Piece:
    if isinstance(item, serving.ReasoningText):
        return Reasoning(str(item))
    return item if isinstance(item, str) else Call(str(item.name), item.arguments)
