"""Errors in OpenAI's shape."""

from typing import Any

from fastapi.responses import JSONResponse

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self._param, self._code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        details = {"type": _TYPES.get(self.status, kind), "param": self._param, "code": self._code}
        return {"error": {"message": str(self)[:1000], **details}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))


def hung_up() -> ApiError:
    """Nobody reads it. The status is nginx's, for the metrics."""
    return ApiError("The client closed the connection.", status=499)
