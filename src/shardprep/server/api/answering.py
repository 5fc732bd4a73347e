"""A request for a completion, from its body to its last chunk."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from shardprep.server.api import metrics
from shardprep.server.api.choices import Choice, Delta
from shardprep.server.api.endpoints import Endpoint
from shardprep.server.api.errors import ApiError, hung_up
from shardprep.server.api.prompts import Prompter
from shardprep.server.api.replicas import ActiveRequest, Replicas
from shardprep.server.api.text import Spelling

BODY_BYTES = 20_000_000


class Answering:
    def __init__(self, name: str, replicas: Replicas, prompter: Prompter) -> None:
        self._name, self._replicas, self._prompter = name, replicas, prompter
        self._spelling = Spelling(prompter.tokenizer)
        self._watchers: set[asyncio.Task[None]] = set()

    def check_model(self, name: str | None) -> None:
        if name not in (None, self._name):
            message = f"This server has the model `{self._name}`, and no `{name}`."
            raise ApiError(message, "model", 404, "model_not_found")

    async def answer(self, http: Request, kind: type[Endpoint[Any]]) -> Response:
        try:
            return await self._answer(http, kind)
        except ApiError as error:
            metrics.RESPONSES.labels(error.status).inc()
            return error.response()

    async def _answer(self, http: Request, kind: type[Endpoint[Any]]) -> Response:
        endpoint = kind(await _body(http), self._replicas.model(), self._prompter, self._spelling)
        self.check_model(endpoint.request.model)
        active = self._replicas.admit(endpoint.count_choices())
        self._watchers.add(watcher := asyncio.create_task(_close_at_the_end(http, active)))
        watcher.add_done_callback(self._watchers.discard)
        choices = await run_in_threadpool(endpoint.make_choices)
        for choice in choices:
            active.submit(choice.sequence)
        head = {
            "id": f"{kind.id_prefix}-{secrets.token_hex(12)}",
            "object": kind.chunk_object if endpoint.request.stream else kind.whole_object,
            "created": int(time.time()),
            "model": self._name,
        }
        deltas = _deltas(active, choices)
        if endpoint.request.stream:
            first = await anext(deltas)  # until then, a failure can have its own status
            events = _events(head, endpoint, choices, first, deltas)
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(events, headers=headers, media_type="text/event-stream")
        wholes = [Delta(choice.index) for choice in choices]
        async for delta in deltas:
            wholes[delta.index].extend(delta)
        rendered = await run_in_threadpool(lambda: list(map(endpoint.render, wholes)))
        body = head | {"choices": rendered, "usage": _usage(endpoint, choices)}
        metrics.RESPONSES.labels(200).inc()
        return Response(msgspec.json.encode(body), media_type="application/json")


async def _body(http: Request) -> bytes:
    too_large = ApiError(f"The body may have at most {BODY_BYTES:,} bytes.", status=413)
    if int(http.headers.get("content-length", 0)) > BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for chunk in http.stream():
            body += chunk
            if len(body) > BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise hung_up() from None
    return bytes(body)


async def _close_at_the_end(http: Request, active: ActiveRequest) -> None:
    """ASGI reports a disconnection when the client leaves, and also once any response is sent."""
    while (await http.receive())["type"] != "http.disconnect":
        pass
    active.close(hung_up())


async def _deltas(active: ActiveRequest, choices: list[Choice]) -> AsyncIterator[Delta]:
    unfinished = {choice.sequence.id: choice for choice in choices}
    while unfinished:
        output = await active.next_output()
        if choice := unfinished.get(output.sequence):
            delta = choice.take(output)
            if delta.finish:
                del unfinished[output.sequence]
                active.cancel(output.sequence)  # after a stop string, it is still running
            yield delta


async def _events(
    head: dict[str, Any],
    endpoint: Endpoint[Any],
    choices: list[Choice],
    first: Delta,
    rest: AsyncIterator[Delta],
) -> AsyncIterator[bytes]:
    def event(value: object) -> bytes:
        return b"data: " + msgspec.json.encode(value) + b"\n\n"

    status = hung_up().status
    try:
        yield event(head | {"choices": [endpoint.render(first)]})
        async for delta in rest:
            yield event(head | {"choices": [endpoint.render(delta)]})
        if endpoint.request.stream_options.include_usage:
            yield event(head | {"choices": [], "usage": _usage(endpoint, choices)})
        status = 200
        yield b"data: [DONE]\n\n"
    except ApiError as error:
        status = error.status
        yield event(error.body())
    finally:
        metrics.RESPONSES.labels(status).inc()


def _usage(endpoint: Endpoint[Any], choices: list[Choice]) -> dict[str, int]:
    read = sum(len(choice.prompt.tokens) for choice in choices[:: endpoint.request.n])
    made = sum(choice.made for choice in choices)
    return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}
