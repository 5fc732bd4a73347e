"""JSON as editors and Windows save it, and as we write it."""

import json
from typing import Any

from shardprep.base import limits
from shardprep.base.errors import ShardprepError

DAMAGED = "Download or copy the file again."


def parse_object(
    data: bytes, where: object, cure: str = DAMAGED, most_values: int = limits.JSON_VALUES
) -> dict[str, Any]:
    """Given bytes, `json.loads` detects UTF-8, -16 and -32 and skips a byte-order mark."""
    if len(data) > most_values and sum(map(data.count, b",[{")) > most_values:
        raise ShardprepError(
            f"{where} is refused: it holds more than {most_values:,} values, far more than any "
            f"model needs. {cure}"
        )
    try:
        value = json.loads(data)
    except MemoryError:
        raise ShardprepError(
            f"There is not enough memory to read {where}. Allow this process more."
        ) from None
    except (ValueError, RecursionError) as error:
        raise ShardprepError(f"{where} is not valid JSON ({error}). {cure}") from None
    if not isinstance(value, dict):
        raise ShardprepError(f"{where} does not hold a JSON object. {cure}")
    return value


def dump_object(value: dict[str, Any]) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def as_plain_utf8(data: bytes) -> bytes:
    """transformers reads JSON as UTF-8 with no byte-order mark, and fails on anything else."""
    encoding = json.detect_encoding(data)
    return data if encoding == "utf-8" else data.decode(encoding, "replace").encode()


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**62
