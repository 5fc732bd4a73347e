"""What a request may say, and errors in OpenAI's shape. Any other option is refused by name."""

import re
import secrets
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from fastapi.responses import JSONResponse
from msgspec import Meta, Struct

from shardprep.server.wire import Sampling

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_SEED_STEP = 0x9E3779B97F4A7C15  # between choices, so that neighbouring seeds share none

Count = Annotated[int, Meta(ge=1, le=2**31)]
TokenId = Annotated[int, Meta(ge=0)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Stop = Annotated[str, Meta(max_length=256)]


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


class _Strict(Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class StreamOptions(_Strict):
    include_usage: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text"]


class ApiRequest(_Strict, kw_only=True):
    model: str | None = None
    n: Count = 1
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    stop: Stop | Annotated[list[Stop], Meta(max_length=16)] = []
    seed: int = msgspec.field(default_factory=lambda: secrets.randbits(64))
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: Fraction = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=2**31)] = 0
    min_p: Fraction = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0, le=10)] = 1.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    logit_bias: Annotated[
        dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=1024)
    ] = {}
    ignore_eos: bool = False
    response_format: ResponseFormat | None = None
    user: str = ""  # a label for the caller's own records

    @property
    def stops(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]

    def sampling(self, choice: int) -> Sampling:
        given = {name: getattr(self, name) for name in Sampling.__struct_fields__}
        given.update(seed=(self.seed + choice * _SEED_STEP) % 2**64, top_k=max(0, self.top_k))
        return Sampling(**given)


class CompletionRequest(ApiRequest, kw_only=True):
    prompt: str | list[str | TokenId | list[TokenId]]
    max_tokens: Annotated[int, Meta(ge=0, le=2**31)] | None = None
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: Count | None = None
    suffix: Literal[""] = ""

    def __post_init__(self) -> None:
        if self.best_of not in (None, self.n):
            raise ApiError("`best_of` is supported only where it equals `n`.", "best_of")

    def prompts(self) -> list[str | list[int]]:
        given: Any = self.prompt
        if isinstance(given, str) or all(isinstance(item, int) for item in given):
            return [given]
        if any(isinstance(item, int) for item in given):
            raise ApiError("`prompt` mixes token ids with whole prompts.", "prompt")
        return list(given)


class TextPart(Struct, tag="text"):
    text: str


class ImageUrl(_Strict):
    url: str
    detail: Literal["auto"] | None = None


class ImagePart(Struct, tag="image_url"):
    image_url: ImageUrl


class CalledFunction(Struct):
    name: str
    arguments: str


class ToolCall(Struct):
    function: CalledFunction
    id: str = ""


class ChatMessage(Struct):
    """Clients send answers back whole, with fields of their own, so others are let through."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart | ImagePart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    function_call: None = None
    audio: None = None


class Function(_Strict):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(_Strict):
    type: Literal["function"]
    function: Function


class ChatRequest(ApiRequest, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=10_000)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, str | int | bool] = {}
    store: bool = False
    modalities: list[Literal["text"]] = []

    def __post_init__(self) -> None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        if self.store:
            raise ApiError("`store` must be false: this server keeps no answers.", "store")
        if any(tool.function.strict for tool in self.tools):
            raise ApiError("`strict` must be false: nothing holds a call to its schema.", "tools")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ApiError("Give `max_tokens` or `max_completion_tokens`, not both.", "max_tokens")

    def offered_tools(self) -> list[dict[str, Any]]:
        tools: list[dict[str, Any]] = msgspec.to_builtins(self.tools)
        return tools if self.tool_choice == "auto" else []


R = TypeVar("R", bound=ApiRequest)


def parse(body: bytes, kind: type[R], defaults: dict[str, Any]) -> R:
    try:
        values = msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ApiError(f"The body must be a JSON object in UTF-8: {error}.") from None
    given = {name: value for name, value in values.items() if value is not None}
    try:
        return msgspec.convert(defaults | given, kind, str_keys=True)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"field `(\w+)`", str(error))
        reason = str(error).replace("Object contains unknown field", "There is no support for")
        raise ApiError(f"{reason}.", named[1][:100] if named else None) from None
