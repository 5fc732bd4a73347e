"""A request's way from its body to the last byte of its answer."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import msgspec
from starlette.types import Receive, Scope, Send

from shardprep.server import limits
from shardprep.server.api.admission import ActiveRequest, Admission, size_of
from shardprep.server.api.choices import Choice, Delta, Spelling
from shardprep.server.api.endpoints import Endpoint
from shardprep.server.api.lanes import Lanes
from shardprep.server.api.monitoring import RESPONSES
from shardprep.server.api.prompts import Prompter
from shardprep.server.api.protocol import ApiError, ImagePart, hung_up

_SMALL_BODY, _LARGE_BODY = 2**14, 2**18  # bytes: parsed on the event loop; sent to the slow lane
_FEW_SCORES = 8  # tokens with log-probabilities, which the event loop renders by itself
_WRITE_BYTES = 2**16
_PIECE_BYTES = 80  # a token's text, as a string in a list
_RENDERERS = ThreadPoolExecutor(2)
_STREAM = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}


def check_model(asked: str | None, name: str) -> None:
    if asked not in (None, name):
        message = f"This server has the model `{name}`, and no `{asked}`."
        raise ApiError(message, "model", 404, "model_not_found")


class Answerer:
    """The ASGI application of one route."""

    def __init__(
        self,
        name: str,
        kind: type[Endpoint[Any]],
        admission: Admission,
        prompter: Prompter,
        lanes: Lanes,
    ) -> None:
        self._name, self._kind, self._admission, self._lanes = name, kind, admission, lanes
        self._prompter, self._spelling = prompter, Spelling(prompter.tokenizer)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply, failure = _Reply(send, scope["state"]["log"]), None
        try:
            with self._admission.request() as active:
                await self._answer(scope, receive, reply, active)
        except ApiError as error:
            error.__context__ = None  # it and the traceback hold the body and the answer
            failure = error.with_traceback(None)
        del active
        RESPONSES.labels(status := failure.status if failure else 200).inc()
        if failure and not reply.has_begun:
            response = failure.response()
            if status == 408:
                response.headers["connection"] = "close"
            await response(scope, receive, send)
        elif failure and reply.is_a_stream:
            await reply.write(_event(failure.body()), is_last=True)
        elif failure:  # half of a whole answer has left
            scope["state"]["connection"].drop()
            await receive()
        reply.facts["status"] = status

    async def _answer(
        self, scope: Scope, receive: Receive, reply: "_Reply", active: ActiveRequest
    ) -> None:
        body = await _body(scope, receive, active)
        scope["state"]["connection"].is_owed_an_answer = True
        watcher = asyncio.create_task(_close_on_hang_up(receive, active))
        choices: list[Choice] = []
        try:
            is_large = len(body) > _LARGE_BODY
            endpoint, count = await self._parse(body, active)
            del body
            check_model(endpoint.request.model, self._name)
            active.take_places(count)
            is_large = is_large or _has_images(endpoint.request)
            choices = await self._lanes.run(endpoint.make_choices, is_large)
            active.submit([choice.sequence for choice in choices])
            kind, is_stream = self._kind, endpoint.request.stream
            head = {
                "id": f"{kind.id_prefix}-{secrets.token_hex(12)}",
                "object": kind.chunk_object if is_stream else kind.whole_object,
                "created": int(time.time()),
                "model": self._name,
            }
            reply.facts["id"] = head["id"]
            await (_stream if is_stream else _whole)(head, endpoint, choices, active, reply)
        finally:
            watcher.cancel()
            if choices:
                reply.facts.update(_usage(endpoint, choices))

    async def _parse(self, body: bytes, active: ActiveRequest) -> tuple[Endpoint[Any], int]:
        """Also gives the number of choices."""
        model, is_large = self._admission.replicas.model(), len(body) > _LARGE_BODY

        def parse() -> tuple[Endpoint[Any], int]:
            if len(body) > _SMALL_BODY:
                self._kind.refuse_unparsed(body, model, self._admission.places)
            endpoint = self._kind(body, model, self._prompter, self._spelling)
            return endpoint, endpoint.count_choices()

        if len(body) <= _SMALL_BODY:
            active.hold(_parsed_size(body))
            return parse()
        active.hold(await self._lanes.parse(partial(_parsed_size, body), is_large))
        return await self._lanes.parse(parse, is_large)


class _Reply:
    def __init__(self, send: Send, facts: dict[str, Any]) -> None:
        self._send, self.facts = send, facts  # for the log
        self.has_begun = self.is_a_stream = False

    async def begin(self, headers: dict[str, str]) -> None:
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": encoded})
        self.has_begun, self.is_a_stream = True, "content-length" not in headers

    async def write(self, data: bytes, is_last: bool = False) -> None:
        """In pieces, each of which the client must take in time."""
        for start in range(0, len(data), _WRITE_BYTES):
            more = not is_last or start + _WRITE_BYTES < len(data)
            piece = data[start : start + _WRITE_BYTES]
            if start:
                await asyncio.sleep(0)
            await self._send({"type": "http.response.body", "body": piece, "more_body": more})


async def _body(scope: Scope, receive: Receive, active: ActiveRequest) -> bytes:
    stated = int(dict(scope["headers"]).get(b"content-length", 0))
    body, more, loop = bytearray(), True, asyncio.get_running_loop()
    started = loop.time()
    while max(stated, len(body)) <= limits.BODY_BYTES:
        if not more:
            return bytes(body)
        earned = min(loop.time(), started + len(body) / limits.SLOWEST_BODY_RATE)
        try:
            async with asyncio.timeout_at(earned + limits.BODY_SECONDS):
                message = await receive()
        except TimeoutError:
            raise ApiError("The body came too slowly. Send it again.", status=408) from None
        if message["type"] == "http.disconnect":
            raise hung_up()
        active.hold(len(message["body"]))
        body += message["body"]
        more = message["more_body"]
    raise ApiError(f"The body may have at most {limits.BODY_BYTES:,} bytes.", status=413)


def _parsed_size(body: bytes) -> int:
    """At most. JSON's parser holds the interpreter, for as long as it has objects to make."""
    escapes = body.lower() if b"\\u00" in body else b""  # a call's arguments are parsed once more
    commas, *others = (body.count(mark) + escapes.count(b"\\u%04x" % mark) for mark in b",[{:")
    brackets = sum(others)
    if commas > limits.BODY_COMMAS or brackets > limits.BODY_BRACKETS:
        raise ApiError(
            f"The body may have at most {limits.BODY_COMMAS:,} commas, and "
            f"{limits.BODY_BRACKETS:,} opening brackets and colons. Send less at a time.",
            status=413,
        )
    width = 1 if body.isascii() and b"\\u" not in body else 4  # of a string's characters
    return width * len(body) + 64 * commas + 128 * brackets


def _has_images(request: Any) -> bool:
    contents = (message.content for message in getattr(request, "messages", ()))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return any(isinstance(part, ImagePart) for part in parts)


async def _close_on_hang_up(receive: Receive, active: ActiveRequest) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    active.close(hung_up())


async def _deltas(active: ActiveRequest, choices: list[Choice]) -> AsyncIterator[tuple[Delta, int]]:
    """Each with the bytes that it stands for, which the caller lets go."""
    unfinished = {choice.sequence.id: choice for choice in choices}
    while unfinished:
        if not active.outputs.empty():
            await asyncio.sleep(0)  # or a backlog would keep the event loop to itself
        output = await active.outputs.get()
        if not (choice := unfinished.get(output.sequence)):
            active.hold(-size_of(output))
            continue
        delta = choice.take(output)
        if choice.sequence.top_logprobs is None:
            delta.tokens.clear()
        if delta.finish:
            del unfinished[output.sequence]
            active.cancel(output.sequence)  # after a stop string, it is still running
        yield delta, size_of(output)


async def _rendered(render: Callable[[Delta], dict[str, Any]], delta: Delta) -> msgspec.Raw:
    def encode() -> msgspec.Raw:
        return msgspec.Raw(msgspec.json.encode(render(delta)))

    if len(delta.tokens) <= _FEW_SCORES:
        return encode()
    return await asyncio.get_running_loop().run_in_executor(_RENDERERS, encode)


async def _whole(
    head: dict[str, Any],
    endpoint: Endpoint[Any],
    choices: list[Choice],
    active: ActiveRequest,
    reply: _Reply,
) -> None:
    sums = {choice.index: Delta(choice.index) for choice in choices}
    sizes, done = [0] * len(choices), [msgspec.Raw()] * len(choices)
    async for delta, size in _deltas(active, choices):
        index, kept = delta.index, size if delta.tokens else _PIECE_BYTES
        active.hold(kept - size)
        sizes[index] += kept
        sums[index].extend(delta)
        if delta.finish:  # as JSON it is far smaller, though the body then copies it
            done[index] = await _rendered(endpoint.render, sums.pop(index))
            active.hold(2 * len(done[index]) - sizes[index])
    body = msgspec.json.encode(head | {"choices": done, "usage": _usage(endpoint, choices)})
    await reply.begin({"content-type": "application/json", "content-length": str(len(body))})
    await reply.write(body, is_last=True)


async def _stream(
    head: dict[str, Any],
    endpoint: Endpoint[Any],
    choices: list[Choice],
    active: ActiveRequest,
    reply: _Reply,
) -> None:
    options = endpoint.request.stream_options
    async for delta, size in _deltas(active, choices):
        if not reply.has_begun:  # until now, a failure could have its own status
            await reply.begin(_STREAM | {"x-accel-buffering": "no"})
        chunk = head | {"choices": [await _rendered(endpoint.render, delta)]}
        if options.include_usage:
            chunk["usage"] = _usage(endpoint, choices) if options.continuous_usage_stats else None
        await reply.write(_event(chunk))
        active.hold(-size)
    if options.include_usage:
        await reply.write(_event(head | {"choices": [], "usage": _usage(endpoint, choices)}))
    await reply.write(b"data: [DONE]\n\n", is_last=True)


def _event(value: object) -> bytes:
    return b"data: " + msgspec.json.encode(value) + b"\n\n"


def _usage(endpoint: Endpoint[Any], choices: list[Choice]) -> dict[str, int]:
    read = sum(len(choice.prompt.tokens) for choice in choices[:: endpoint.request.n])
    made = sum(choice.made for choice in choices)
    return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}
