"""The routes, and the key that guards them."""

import hmac
import os
import time
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from shardprep.server.api import metrics
from shardprep.server.api.answering import Answering
from shardprep.server.api.endpoints import Chat, Completions
from shardprep.server.api.errors import ApiError
from shardprep.server.api.prompts import Prompter
from shardprep.server.api.replicas import Replicas


def make_app(name: str, replicas: Replicas, prompter: Prompter, api_key: str | None) -> ASGIApp:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    answering, started = Answering(name, replicas, prompter), int(time.time())

    def description() -> dict[str, Any]:
        about = {"id": name, "object": "model", "created": started, "owned_by": "shardprep"}
        return about | {"max_model_len": replicas.model().context}

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answering.answer(request, Chat)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await answering.answer(request, Completions)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [description()]}

    @app.get("/v1/models/{asked:path}")
    async def model(asked: str) -> dict[str, Any]:
        answering.check_model(asked)
        return description()

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> dict[str, str]:
        replicas.model()  # or 503
        return {"status": "ok"}

    @app.get("/metrics")
    async def report() -> Response:
        text = prometheus_client.generate_latest(metrics.REGISTRY)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _as_openai_does)
    return _guarded(app, api_key) if api_key else app


async def _as_openai_does(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        where = f"{request.method} {request.scope['path']}"
        error = ApiError(f"{error.detail}: {where}.", status=error.status_code)
    if not isinstance(error, ApiError):
        error = ApiError("The server failed. Its log says why.", status=500)
    return error.response()


def _guarded(app: ASGIApp, key: str) -> ASGIApp:
    async def check(scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        has_key = scheme.lower() == b"bearer" and hmac.compare_digest(given, os.fsencode(key))
        if has_key or scope["path"] == "/health":
            return await app(scope, receive, send)
        message = "Send the server's API key, as `Authorization: Bearer KEY`."
        await ApiError(message, status=401, code="invalid_api_key").response()(scope, receive, send)

    return check
