"""What a request may say, and errors in OpenAI's shape. Any other option is refused by name."""

import re
import secrets
from typing import Annotated, Any, ClassVar, Literal, TypeVar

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
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_MOST_MESSAGES = 10_000

# Labels, and hints for caches and queues. They can't change an answer.
_IGNORED = {
    *("user", "safety_identifier", "metadata", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control"),
    *("request_id", "session_id", "priority", "cache_salt"),
}
# Clients send answers back whole, with their own records of them.
_IGNORED_IN_MESSAGES = {
    *("id", "index", "type", "status", "timestamp", "created_at", "metadata", "annotations"),
    *("parsed", "provider_specific_fields", "cache_control", "prompt_cache_breakpoint"),
}
_NO_CONTENT: tuple[Any, ...] = (None, "", [])  # a tool's result of 0, false or {} says something
_NOTHING: tuple[Any, ...] = (*_NO_CONTENT, False, {})
# vLLM's options, each with the value at which it does nothing.
_VLLM_OPTIONS: dict[str, Any] = {
    "response_format": "text",  # its type
    "min_tokens": 0,
    "length_penalty": 1,
    **dict.fromkeys(("stop_token_ids", "bad_words", "documents"), None),
    **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens"), True),
    **dict.fromkeys(("add_generation_prompt", "include_reasoning"), True),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output"), False),
    **dict.fromkeys(("continue_final_message", "return_token_ids"), False),
    **dict.fromkeys(("structured_outputs", "allowed_token_ids", "prompt_logprobs"), None),
    **dict.fromkeys(("truncate_prompt_tokens", "thinking_token_budget"), None),
}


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


class LeftToVllm(ApiError):
    """For a feature that vLLM has. The endpoint adds the command."""

    def with_command(self, command: str | None, tool_parser: str | None) -> ApiError:
        if command is None:
            return self
        if self._param in ("tools", "tool_choice"):
            command += f" --enable-auto-tool-choice --tool-call-parser {tool_parser or 'PARSER'}"
            command += "" if tool_parser else "  # vLLM's docs name each family's PARSER"
        return ApiError(f"{self} For that, serve this model with vLLM: {command}", self._param)


def hung_up() -> ApiError:
    """Nobody reads it. The status is nginx's, for the metrics."""
    return ApiError("The client closed the connection.", status=499)


class _Strict(Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class StreamOptions(_Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # padding, which nobody reads


class ApiRequest(_Strict, kw_only=True):
    # Options that it lacks, each with the value that asks for nothing.
    neutral: ClassVar[dict[str, Any]] = {}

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
    repetition_penalty: Annotated[float, Meta(ge=0.001, le=10)] = 1.0  # less could overflow
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    logit_bias: Annotated[
        dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=1024)
    ] = {}
    ignore_eos: bool = False

    @property
    def stops(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]

    def sampling(self, choice: int) -> Sampling:
        given = {name: getattr(self, name) for name in Sampling.__struct_fields__}
        given.update(seed=(self.seed + choice * _SEED_STEP) % 2**64, top_k=max(0, self.top_k))
        return Sampling(**given)


class CompletionRequest(ApiRequest, kw_only=True):
    neutral: ClassVar[dict[str, Any]] = {"suffix": "", "add_special_tokens": True}

    prompt: str | list[str | TokenId | list[TokenId]]
    max_tokens: Annotated[int, Meta(ge=0, le=2**31)] | None = None
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: Count | None = None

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


class RefusalPart(Struct, tag="refusal"):
    text: str = msgspec.field(name="refusal")


class ImageUrl(_Strict):
    url: str
    detail: Literal["auto", "low", "high", "original"] | None = None  # the processor decides
    format: str | None = None  # LiteLLM's; the bytes decide


class ImagePart(_Strict, tag="image_url"):
    image_url: ImageUrl
    # Labels, and hints for caches.
    id: Any = None
    uuid: Any = None
    cache_control: Any = None
    prompt_cache_breakpoint: Any = None


class CalledFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct):
    function: CalledFunction
    id: str | None = None


class ChatMessage(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart | RefusalPart | ImagePart] = ""
    refusal: str = ""
    name: str = ""
    tool_calls: list[ToolCall] = []
    tool_call_id: str = ""
    reasoning_content: str = ""
    reasoning: str = ""  # as vLLM and OpenRouter spell it
    thinking: str = ""  # as transformers and Ollama do

    def __post_init__(self) -> None:
        if len({self.reasoning_content, self.reasoning, self.thinking} - {""}) > 1:
            raise ApiError("A message gives its reasoning twice, and the two differ.", "messages")

    def parts(self) -> list[TextPart | RefusalPart | ImagePart]:
        if isinstance(self.content, list):
            return self.content + [RefusalPart(self.refusal)] * bool(self.refusal)
        return [TextPart("\n".join(filter(None, (self.content, self.refusal))))]

    def text(self) -> str:
        return "\n".join(part.text for part in self.parts() if not isinstance(part, ImagePart))


class Function(_Strict):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class OfferedTool(_Strict):
    type: Literal["function"]
    function: Function
    cache_control: Any = None


class ChatRequest(ApiRequest, kw_only=True):
    neutral: ClassVar[dict[str, Any]] = {
        "functions": [],
        "function_call": "none",
        "modalities": ["text"],
        "best_of": 1,
        **dict.fromkeys(("store", "echo", "add_special_tokens"), False),
    }

    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=_MOST_MESSAGES)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[OfferedTool] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Effort | None = None
    verbosity: Literal["low", "medium", "high"] | None = None

    def __post_init__(self) -> None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        if self.tool_choice == "auto" and any(tool.function.strict for tool in self.tools):
            raise LeftToVllm("`strict` must be false: nothing holds a call to its schema.", "tools")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ApiError("Give `max_tokens` or `max_completion_tokens`, not both.", "max_tokens")

    def offered_tools(self) -> list[dict[str, Any]]:
        tools = self.tools if self.tool_choice == "auto" else []
        return [{"type": t.type, "function": msgspec.to_builtins(t.function)} for t in tools]


R = TypeVar("R", bound=ApiRequest)


def parse(body: bytes, kind: type[R], defaults: dict[str, Any]) -> R:
    try:
        values = msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ApiError(f"The body must be a JSON object in UTF-8: {error}.") from None
    neutral = _VLLM_OPTIONS | kind.neutral
    given = {name: value for name, value in values.items() if _is_kept(name, value, kind, neutral)}
    if isinstance(messages := given.get("messages"), list) and len(messages) <= _MOST_MESSAGES:
        given["messages"] = list(map(_without_records, messages))
    try:
        return msgspec.convert(defaults | given, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise _as_a_sentence(str(error)) from None


def _is_kept(name: str, value: Any, kind: type[ApiRequest], neutral: dict[str, Any]) -> bool:
    """False for an option that asks for nothing. One that is kept is used, or refused later."""
    if name == "response_format" and isinstance(value, dict):
        value = value.get("type", value)
    if value is None or name in _IGNORED or (name in neutral and value in (neutral[name], [], {})):
        return False
    if name in ("response_format", "structured_outputs") or name.startswith("guided_"):
        reason = f"`{name}` is not supported: this server can't hold an answer to JSON or a schema."
        raise LeftToVllm(reason, name[:100])
    if name == "tool_choice" and (value in ("required", "any") or isinstance(value, dict)):
        reason = "`tool_choice` must be 'auto' or 'none': this server can't force a call."
        raise LeftToVllm(reason, name)
    if name in _VLLM_OPTIONS:
        raise LeftToVllm(f"`{name}` is not supported.", name)
    if name in neutral:
        only = msgspec.json.encode(neutral[name]).decode()
        raise ApiError(f"`{name}` is supported only where it is {only}.", name)
    if name not in kind.__struct_fields__:
        raise ApiError(f"There is no support for `{name[:100]}`.", name[:100])
    return True


def _without_records(message: Any) -> Any:
    if not isinstance(message, dict):
        return message
    return {
        name: value
        for name, value in message.items()
        if value not in (_NO_CONTENT if name == "content" else _NOTHING)
        and name not in _IGNORED_IN_MESSAGES
    }


# From msgspec's words to ours. The first that matches is taken.
_SENTENCES = {
    r"Object contains unknown field `(.*)`": "There is no support for `{inside}{0}`.",
    r"Object missing required field `(.*)`": "`{inside}{0}` is required.",
    r"Invalid (?:enum )?value (.*)": "There is no support for {0} as `{path}`.",
    r"Expected `(.*)`, got `(.*)`": "`{path}` must be of type {0}, and not {1}.",
    r"Expected `\w+` of length (.*)": "The length of `{path}` must be {0}.",
    r"Expected `\w+` (.*)": "`{path}` must be {0}.",
    r"(.*)": "`{path}` is not valid: {0}.",
}


def _as_a_sentence(error: str) -> ApiError:
    reason, _, path = re.sub(r" - at (`key` in )?`\$\.?", "\0", error[:1000]).partition("\0")
    path = path.removesuffix("`")
    matches = ((re.fullmatch(theirs, reason, re.S), ours) for theirs, ours in _SENTENCES.items())
    words, sentence = next((found.groups(), ours) for found, ours in matches if found)
    message = sentence.format(*words, path=path, inside=path and f"{path}.")
    return ApiError(message, re.split(r"\W", path or words[0])[0])
