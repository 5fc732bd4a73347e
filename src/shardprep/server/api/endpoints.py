"""What differs between /v1/completions and /v1/chat/completions."""

import codecs
import secrets
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from itertools import count
from typing import Any, ClassVar, Generic

import msgspec

from shardprep.server.api.choices import Choice, Delta, Detokenizer, Spelling, Stops
from shardprep.server.api.parsing import Call, Parser, Reasoning
from shardprep.server.api.prompts import Prompt, Prompter, past_the_context
from shardprep.server.api.protocol import ApiError, ChatRequest, CompletionRequest, R, parse
from shardprep.server.wire import Ready, SequenceRequest, Token

_IDS = count()
_COMPLETION_TOKENS = 16  # OpenAI's default


class Endpoint(ABC, Generic[R]):
    """One request to it."""

    kind: type[R]
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: bytes, model: Ready, prompter: Prompter, spelling: Spelling) -> None:
        with prompter.pointing_to_vllm():
            self.request = parse(body, self.kind, model.defaults)
        self._model, self._prompter, self._spelling = model, prompter, spelling
        if max(self.request.logit_bias, default=0) >= model.vocabulary:
            raise ApiError(f"`logit_bias` takes tokens below {model.vocabulary}.", "logit_bias")

    @staticmethod
    def refuse_unparsed(body: bytes, model: Ready, most_choices: int) -> None:
        """What its bytes already show to be too much. It may let more through, but never less."""

    @abstractmethod
    def count_choices(self) -> int: ...

    @abstractmethod
    def make_choices(self) -> list[Choice]:
        """Slow, since it tokenizes."""

    @abstractmethod
    def render(self, delta: Delta) -> dict[str, Any]:
        """As an item of `choices`. Called with each choice's deltas in order, or their sum."""

    def _sequence(
        self, prompt: Prompt, choice: int, asked: int | None, default: int, param: str
    ) -> SequenceRequest:
        model, length = self._model, len(prompt.tokens)
        room = model.context - (0 if model.is_encoder_decoder else length)
        if (least := 1 if asked is None else asked) > room:
            what = f"The prompt's {length} tokens and the answer's {least} make {length + least}"
            raise past_the_context(what, model, param)
        tokens = min(default, room) if asked is None else max(asked, 1)
        ends = [] if self.request.ignore_eos else list(model.end_tokens)
        sampling = self.request.sampling(choice)
        return SequenceRequest(
            next(_IDS), prompt.tokens, tokens, sampling, ends, media=prompt.media
        )


class _UnparsedPrompt(msgspec.Struct):
    prompt: msgspec.Raw = msgspec.Raw()


class Completions(Endpoint[CompletionRequest]):
    kind, id_prefix = CompletionRequest, "cmpl"
    whole_object = chunk_object = "text_completion"

    @staticmethod
    def refuse_unparsed(body: bytes, model: Ready, most_choices: int) -> None:
        """Millions of small objects would leave the process larger, even once they are freed.

        Python keeps each megabyte of them in which another request has put an object meanwhile.
        """
        try:
            given = bytes(msgspec.json.decode(body, type=_UnparsedPrompt).prompt)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return  # `parse` says why
        # Both are lower bounds. A text may hold any comma or bracket, and a quote if escaped.
        if b'"' in given:
            prompts, tokens = (given.count(b'"') - given.count(b'\\"')) // 2, 0
        else:
            prompts = max(1, given.count(b"[") - 1)
            tokens = (given.count(b",") + 1) // prompts
        if prompts > most_choices:
            reason = f"There are at least {prompts} prompts; the most is {most_choices}."
            raise ApiError(reason, "prompt")
        if tokens > model.context:
            raise past_the_context(f"A prompt has at least {tokens} tokens", model, "prompt")

    def count_choices(self) -> int:
        return len(self.request.prompts()) * self.request.n

    def make_choices(self) -> list[Choice]:
        request, model, choices = self.request, self._model, list[Choice]()
        asked = request.max_tokens
        if request.echo and model.is_encoder_decoder:
            raise ApiError("`echo` is not supported for a model with an encoder.", "echo")
        for given in request.prompts():
            prompt = self._prompter.plain(given, model)
            before = [] if model.is_encoder_decoder else prompt.tokens[-8:]
            for number in range(request.n):
                sequence = self._sequence(prompt, number, asked, _COMPLETION_TOKENS, "prompt")
                sequence.top_logprobs = request.logprobs
                sequence.scores_prompt = request.echo and request.logprobs is not None
                text = Detokenizer(self._prompter.tokenizer, before, keeps_special=False)
                choice = Choice(len(choices), sequence, prompt, text, Stops(request.stops))
                choice.echoes, choice.only_echoes = request.echo, asked == 0
                choices.append(choice)
        self._offsets: defaultdict[int, _Offsets] = defaultdict(_Offsets)
        return choices

    def render(self, delta: Delta) -> dict[str, Any]:
        text = "".join(map(str, delta.pieces))
        logprobs = None if self.request.logprobs is None else self._logprobs(delta, text)
        details = {"logprobs": logprobs, "finish_reason": delta.finish}
        return {"index": delta.index, "text": text, **details}

    def _logprobs(self, delta: Delta, text: str) -> dict[str, list[Any]]:
        spelling, is_first = self._spelling, delta.index not in self._offsets
        offsets, tokens = self._offsets[delta.index], delta.tokens
        shown = [b"" if t.id in spelling.special else spelling.bytes_of(t.id) for t in tokens]
        logprobs: dict[str, list[Any]] = {
            "tokens": [spelling.text_of(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": list(map(self._alternatives, tokens)),
            "text_offset": offsets.of(shown, text),
        }
        if is_first and self.request.echo:  # nothing predicts the first token
            logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        return logprobs

    def _alternatives(self, token: Token) -> dict[str, float]:
        by_text: dict[str, float] = {}
        for other, logprob in [*token.top, (token.id, token.logprob)]:
            by_text.setdefault(self._spelling.text_of(other), logprob)
        return by_text


class _Offsets:
    """Where each token starts in a choice's text, in characters."""

    def __init__(self) -> None:
        self._decoder, self._length = codecs.getincrementaldecoder("utf-8")("replace"), 0

    def of(self, tokens: list[bytes], text: str) -> list[int]:
        offsets = []
        for data in tokens:
            offsets.append(self._length)
            if not self._length and text[:1].strip():  # some tokenizers start with a space
                data = data.removeprefix(b" ")
            self._length += len(self._decoder.decode(data))
        return offsets


class Chat(Endpoint[ChatRequest]):
    kind, id_prefix = ChatRequest, "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def count_choices(self) -> int:
        return self.request.n

    def make_choices(self) -> list[Choice]:
        request, prompter, choices = self.request, self._prompter, []
        prompt, markup = prompter.chat(request, self._model), prompter.markup
        opening, ends = markup.opening(prompt.text), {*self._model.end_tokens, *prompter.turn_ends}
        asked, tools = request.max_completion_tokens or request.max_tokens, request.offered_tools()
        for number in range(request.n):
            sequence = self._sequence(prompt, number, asked, self._model.context, "messages")
            sequence.top_logprobs = request.top_logprobs if request.logprobs else None
            sequence.end_tokens = [] if request.ignore_eos else list(ends)
            parser = Parser(markup, opening, tools) if markup.regions else None
            text = Detokenizer(prompter.tokenizer, [], keeps_special=bool(parser))
            choice = Choice(number, sequence, prompt, text, Stops(request.stops), parser)
            choice.one_call = not request.parallel_tool_calls
            choice.hidden = ends if parser else set()
            choices.append(choice)
        self._calls = Counter[int]()  # so far, of each choice that has begun
        return choices

    def render(self, delta: Delta) -> dict[str, Any]:
        message: dict[str, Any] = {} if delta.index in self._calls else {"role": "assistant"}
        calls = [piece for piece in delta.pieces if isinstance(piece, Call)]
        content = "".join(piece for piece in delta.pieces if isinstance(piece, str))
        message["content"] = content or (None if calls else "")
        if reasoning := "".join(p.text for p in delta.pieces if isinstance(p, Reasoning)):
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [
                {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": vars(call)}
                | ({"index": index} if self.request.stream else {})
                for index, call in enumerate(calls, self._calls[delta.index])
            ]
        self._calls[delta.index] += len(calls)
        return {
            "index": delta.index,
            "delta" if self.request.stream else "message": message,
            "logprobs": self._logprobs(delta.tokens) if self.request.logprobs else None,
            "finish_reason": delta.finish,
        }

    def _logprobs(self, tokens: list[Token]) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            text, data = self._spelling.text_of(token), self._spelling.bytes_of(token)
            return {"token": text, "logprob": logprob, "bytes": list(data)}

        content = [
            entry(token.id, token.logprob) | {"top_logprobs": [entry(*top) for top in token.top]}
            for token in tokens
        ]
        return {"content": content, "refusal": None}
