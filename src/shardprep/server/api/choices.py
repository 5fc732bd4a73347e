"""A request's choices: from tokens to text, as they arrive."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from shardprep.server.api.parsing import Call, Parser, Piece, Reasoning
from shardprep.server.api.prompts import Prompt
from shardprep.server.wire import Output, SequenceRequest, Token

# A byte-level vocabulary spells visible Latin-1 bytes as they are, and the rest from U+0100 on.
_HIDDEN = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
_BYTE_OF = {chr(256 + _HIDDEN.index(b) if b in _HIDDEN else b): b for b in range(256)}
_LONGEST_WAIT = 16  # tokens, for the rest of a character


class Detokenizer:
    """A token's text depends on the one before it, and may be only part of a character."""

    def __init__(self, tokenizer: Any, before: list[int], keeps_special: bool) -> None:
        self._tokenizer, self._skips = tokenizer, not keeps_special
        while self._decode(before).startswith("\ufffd"):  # half a character spoils the bytes after
            before = before[1:]
        self._old, self._old_text = before, self._decode(before)
        self._new: list[int] = []

    def add(self, tokens: list[int], is_last: bool) -> str:
        self._new += tokens
        both = self._decode(self._old + self._new)
        is_intact = both.startswith(self._old_text)
        text = both[len(self._old_text) :] if is_intact else self._decode(self._new)
        unfinished = "\ufffd" if text.endswith("\ufffd") and not is_last else ""
        if unfinished and len(self._new) < _LONGEST_WAIT:
            return ""
        if text:  # an unfinished character is left for the next token to complete
            self._old, self._old_text = self._new, self._decode(self._new).removesuffix(unfinished)
        self._new = []
        return text.removesuffix(unfinished)

    def _decode(self, tokens: list[int]) -> str:
        options = {"skip_special_tokens": self._skips, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(tokens, **options))


class Stops:
    """Ends a text before any of some strings, and holds back what may be the start of one."""

    def __init__(self, stops: list[str]) -> None:
        self._stops, self._held = stops, ""
        self._longest = max(map(len, stops), default=0)
        self.was_found = False

    def filter(self, text: str, is_last: bool) -> str:
        text = self._held + text
        if places := [text.index(stop) for stop in self._stops if stop in text]:
            self.was_found = True
            return text[: min(places)]
        tail = range(max(0, len(text) - self._longest), len(text))
        starts = (at for at in tail if any(s.startswith(text[at:]) for s in self._stops))
        end = len(text) if is_last else next(starts, len(text))
        self._held = text[end:]
        return text[:end]


class Spelling:
    """Each token by itself, for log-probabilities."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._anchor = tokenizer("a", add_special_tokens=False)["input_ids"]
        self.special = set(tokenizer.all_special_ids)
        self.bytes_of = cache(self._bytes_of)

    def text_of(self, token: int) -> str:
        return self.bytes_of(token).decode(errors="backslashreplace")

    def _bytes_of(self, token: int) -> bytes:
        text = Detokenizer(self._tokenizer, self._anchor, keeps_special=True).add([token], True)
        if "\ufffd" in text:
            name = self._tokenizer.convert_ids_to_tokens(token)
            if byte := re.fullmatch("<0x(..)>", name):
                return bytes.fromhex(byte[1])
            if set(name) <= _BYTE_OF.keys():
                return bytes(_BYTE_OF[letter] for letter in name)
            with suppress(AttributeError):  # only mistral-common's Tekken has this
                tekken = self._tokenizer.tokenizer.instruct_tokenizer.tokenizer
                return bytes(tekken.id_to_byte_piece(token))
        return text.encode()


@dataclass
class Delta:
    """What a choice has gained. Added up, deltas give the whole."""

    index: int
    pieces: list[Piece] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    finish: str | None = None

    def extend(self, later: "Delta") -> None:
        self.pieces += later.pieces
        self.tokens += later.tokens
        self.finish = later.finish


@dataclass
class Choice:
    index: int
    sequence: SequenceRequest
    prompt: Prompt
    detokenizer: Detokenizer
    stops: Stops
    parser: Parser | None = None
    echoes: bool = False
    only_echoes: bool = False  # the sequence still makes a token, which is dropped
    one_call: bool = False
    hidden: set[int] = field(default_factory=set)  # end tokens, which `ignore_eos` lets through
    made: int = 0  # tokens
    _calls: int = 0
    _has_begun: bool = False
    _follows_reasoning: bool = False

    def take(self, output: Output) -> Delta:
        delta = Delta(self.index, tokens=list(output.prompt), finish=output.finish)
        if self.echoes and not self._has_begun:
            delta.pieces.append(self.prompt.text)
            delta.tokens.insert(0, Token(self.prompt.tokens[0]))
        self._has_begun = True
        if output.token and self.only_echoes:
            delta.finish = "length"
        elif output.token:
            self._add(output.token, delta)
        return delta

    def _add(self, token: Token, delta: Delta) -> None:
        self.made += 1
        delta.tokens.append(token)
        is_last = delta.finish is not None
        is_shown = delta.finish != "stop" and token.id not in self.hidden
        text = self.detokenizer.add([token.id] if is_shown else [], is_last)
        pieces = self.parser.feed(text, delta.finish) if self.parser else [text]
        for piece in filter(None, self._until_a_stop(pieces, is_last)):
            delta.pieces.append(piece)
            self._calls += isinstance(piece, Call)
            if self._calls and self.one_call:
                delta.finish = "stop"
                break
        if self.stops.was_found:
            delta.finish = "stop"
        if self._calls and delta.finish == "stop":
            delta.finish = "tool_calls"

    def _until_a_stop(self, pieces: Sequence[Piece], is_last: bool) -> Iterator[Piece]:
        """Stops apply to the content, which starts after the blank lines that follow reasoning."""
        for piece in pieces:
            if isinstance(piece, str):
                content = piece.lstrip("\n") if self._follows_reasoning else piece
                self._follows_reasoning &= not content
                yield piece[: len(piece) - len(content)] + self.stops.filter(content, False)
                if self.stops.was_found:
                    return
            else:
                self._follows_reasoning = isinstance(piece, Reasoning)
                yield from (self.stops.filter("", True), piece)
        if is_last:
            yield self.stops.filter("", True)
