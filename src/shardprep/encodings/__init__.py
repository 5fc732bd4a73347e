"""How a logical weight is stored. docs/architecture.md says how to add an encoding."""

from collections.abc import Callable

from shardprep.base.errors import UsageError
from shardprep.encodings.encoding import Writable
from shardprep.encodings.int8 import int8_for
from shardprep.encodings.plain import PLAIN
from shardprep.families.blueprint import Weight

# By `--quantize`: the encoding that a weight gets.
QUANTIZERS: dict[str, Callable[[Weight], Writable]] = {"int8": int8_for}


def check_quantize(quantize: str | None) -> None:
    if quantize is not None and quantize not in QUANTIZERS:
        raise UsageError(f"--quantize {quantize} is not supported. Use {' or '.join(QUANTIZERS)}.")


def encoding_for(weight: Weight | None, quantize: str | None) -> Writable:
    return QUANTIZERS[quantize](weight) if quantize and weight else PLAIN
