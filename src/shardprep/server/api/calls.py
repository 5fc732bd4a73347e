"""Each form of tool call. Strings and numbers reach the client as the model spelled them."""

import ast
import re
from contextlib import suppress
from functools import partial
from itertools import islice
from types import NoneType
from typing import Any

import msgspec
import regex
from msgspec import Raw

from shardprep.server.api.parsing import Call, Region, Tools

GAP = r"\s{0,8}"  # white space before a marker is part of it
_MOST_SCHEMAS = 32  # that are read for one parameter; they may refer to each other
_LONGEST_REFERENCE = 1000  # characters
_GEMMA_QUOTE = '<|"|>'
_TYPE_BY_FIRST_LETTER = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
_TYPE_BY_CLASS = {str: "string", dict: "object", list: "array", bool: "boolean", NoneType: "null"}


def _decode(text: str | Raw, kind: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:  # not a ValueError in every version
        raise ValueError(error) from None


def _encode(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _call(name: str, arguments: str) -> list[Call]:
    _decode(arguments, dict[str, Raw])
    return [Call(name, arguments.strip())]


def _parts(pattern: str, text: str) -> tuple[str, ...]:
    if not (found := re.fullmatch(pattern, text.strip(), re.DOTALL)):
        raise ValueError("no call")
    return found.groups()


def _ends_in_json_string(text: str, began: bool) -> bool:
    return began ^ bool(re.sub(r"\\.", "", text).count('"') % 2)


def _read_json(text: str, tools: Tools) -> list[Call]:
    """<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>"""
    body = text.strip().removeprefix("<tool_call>").removesuffix("</tool_call>")
    fields = _decode(body, dict[str, Raw])
    name = _decode(fields.pop("name", "null"), str)
    arguments = bytes(fields.get("arguments", b"null" if fields else b"{}")).decode()
    return _call(name, _decode(arguments, str) if arguments.startswith('"') else arguments)


def _ends_in_parameter(text: str, began: bool) -> bool:
    opened, closed = text.rfind("<parameter="), text.rfind("</parameter>")
    return began if opened == closed else opened > closed


def _read_xml(text: str, tools: Tools, padding: str) -> list[Call]:
    """<tool_call><function=f><parameter=x>1</parameter></function></tool_call>"""
    pattern = r"(?:<tool_call>\s*)?<function=([^>\n]+)>(.*)</function>\s*(?:</tool_call>)?"
    name, body = _parts(pattern, text)
    schemas = (t["function"].get("parameters") for t in tools if t["function"]["name"] == name)
    schema, arguments = next(schemas, None) or {}, {}
    *parameters, rest = re.split(r"</parameter>(?=\s*(?:<parameter=|\Z))", body)
    for parameter in parameters:
        key, value = _parts(r"<parameter=([^>\n]+)>(.*)</parameter>", f"{parameter}</parameter>")
        value = value.removeprefix(padding).removesuffix(padding)
        arguments[key] = _typed(value, _types(schema, key))
    if rest.strip() or len(arguments) < len(parameters):
        raise ValueError("part of the call would be lost")
    return _call(name, "{" + ", ".join(f"{_encode(k)}: {v}" for k, v in arguments.items()) + "}")


def _child(schema: Any, *keys: str) -> Any:
    for key in keys:
        schema = schema.get(key) if isinstance(schema, dict) else None
    return schema


def _types(root: Any, key: str) -> set[str]:
    """Those that a tool's JSON schema allows for a parameter. The client may send anything.

    This runs on the event loop, so it copies nothing that may be large.
    """

    def listed(key: str) -> list[Any]:
        value = _child(schema, key)
        return value[:_MOST_SCHEMAS] if isinstance(value, list) else [value] * (value is not None)

    types, schemas = set[str](), [_child(root, "properties", key)]
    for schema in islice(schemas, _MOST_SCHEMAS):
        types |= {name for name in listed("type") if type(name) is str}
        types |= {_TYPE_BY_CLASS.get(type(v), "number") for v in listed("enum") + listed("const")}
        types |= {"null"} if _child(schema, "nullable") else set()
        schemas += listed("anyOf") + listed("oneOf") + listed("allOf")
        if isinstance(path := _child(schema, "$ref"), str):
            schemas.append(_child(root, *path[:_LONGEST_REFERENCE].split("/", 8)[1:]))
    return types | {"number"} if "integer" in types else types


def _type_of(json: str) -> str:
    return "string" if json[0] == '"' else _TYPE_BY_FIRST_LETTER.get(json[0], "number")


def _typed(value: str, types: set[str]) -> str:
    """As JSON. The text has no quotes, so only the tool's schema tells 1 from "1"."""
    if types := types - {"string"}:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            try:
                json = bytes(_decode(value, Raw)).decode().strip()
            except ValueError:  # the templates write True, None and some lists as Python does
                json = _encode(ast.literal_eval(value.strip()))
            if _type_of(json) in types:
                return json
    return _encode(value)


def _read_gemma(text: str, tools: Tools) -> list[Call]:
    """<|tool_call>call:f{x:1,y:<|"|>a<|"|>}<tool_call|>"""

    def as_json(found: re.Match[str]) -> str:
        return _encode(found[1].strip()) if found[1] else "null" if found[2] else found[0]

    name, body = _parts(r"<\|tool_call>call:([^{]+)(.*)", text.removesuffix("<tool_call|>"))
    parts = body.split(_GEMMA_QUOTE)
    string_key_or_none = r'"(?:\\.|[^"\\])*"?|(?<=[{,])([^][{},:"]++)(?=:)|(None)'
    parts[::2] = [re.sub(string_key_or_none, as_json, part) for part in parts[::2]]
    parts[1::2] = map(_encode, parts[1::2])
    return _call(name, "".join(parts))


def read_harmony(text: str, tools: Tools) -> list[Call]:
    """<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x": 1}<|call|>"""
    header, _, body = text.partition("<|message|>")
    [name] = _parts(r".*to=functions\.([^\s<]+).*", header)
    return _call(name, body.removesuffix("<|call|>").removesuffix("<|end|>"))


JSON_CALL = Region(
    "call",
    regex.compile(rf"{GAP}<tool_call>{GAP}\{{"),
    regex.compile("</tool_call>"),
    _read_json,
    _ends_in_json_string,
)
# Qwen3-Coder often leaves out the first tag. A value has one newline on each side, or none at all.
XML_CALL, UNPADDED_XML_CALL = (
    Region(
        "call",
        regex.compile(f"{GAP}(?:<tool_call>{GAP})?<function="),
        regex.compile("</tool_call>"),
        partial(_read_xml, padding=padding),
        _ends_in_parameter,
    )
    for padding in ("\n", "")
)
GEMMA_CALL = Region(
    "call",
    regex.compile(r"<\|tool_call>"),
    regex.compile(r"<tool_call\|>"),
    _read_gemma,
    lambda text, began: began ^ bool(text.count(_GEMMA_QUOTE) % 2),
)
