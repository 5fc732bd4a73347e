"""One of a request's choices, as its tokens arrive."""

from dataclasses import dataclass, field
from typing import Any

from shardprep.server.api.parsing import Call, Parser, Piece
from shardprep.server.api.prompts import Prompt
from shardprep.server.api.text import Detokenizer, Stops
from shardprep.server.wire import Output, SequenceRequest, Token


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
    made: int = 0  # tokens
    _calls: int = 0
    _has_begun: bool = False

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
        text = self.detokenizer.add([] if delta.finish == "stop" else [token.id], is_last)
        text = self.stops.filter(text, is_last)
        if self.stops.was_found:
            delta.finish = "stop"
        pieces: list[Any] = [text]
        if self.parser:
            pieces = self.parser.feed(text, delta.finish is not None)
        for piece in filter(None, pieces):
            delta.pieces.append(piece)
            self._calls += isinstance(piece, Call)
            if self._calls and self.one_call:
                delta.finish = "stop"
                break
        if self._calls and delta.finish == "stop":
            delta.finish = "tool_calls"
