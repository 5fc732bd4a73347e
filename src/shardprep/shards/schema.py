"""The fields of shardprep.json, as docs/format.md lists them. msgspec checks their types."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from shardprep.base import limits
from shardprep.encodings.encoding import Encoding

Count = Annotated[int, Meta(ge=0, lt=2**62)]
Checksum = Annotated[str, Meta(pattern=r"^[0-9a-f]{16,64}\Z")]
DtypeName = Literal["float16", "bfloat16", "float32"]
RankRanges = Annotated[tuple[tuple[Count, Count], ...], Meta(max_length=16)]


class OriginFields(Struct):
    name: str
    commit: Checksum | None


class AdapterFields(OriginFields):
    checksum: Checksum | None = None


class StepFields(Struct):
    dtype: DtypeName | None
    quantize: str | None
    adapters: list[AdapterFields]


class CutFields(Struct):
    axis: Count
    ranges: tuple[RankRanges, ...]


class TensorFields(Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    dtype: str
    shape: tuple[Count, ...]
    cut: Count | None
    part: Count
    checksum: Checksum


class EncodingFields(Struct):
    encoding: Encoding
    weights: list[str]


class ManifestFields(Struct):
    format: Annotated[int, Meta(ge=1)]
    layout: str
    tp: Annotated[int, Meta(ge=1, le=limits.RANKS)]
    dtype: DtypeName
    quantize: str | None
    source: OriginFields
    licence: dict[str, str]
    recipe: Checksum
    tied: dict[str, str]
    files: dict[str, tuple[Count, Checksum]]
    cuts: list[CutFields]
    tensors: Annotated[dict[str, TensorFields], Meta(min_length=1, max_length=limits.TENSORS)]
    # Old formats lack some of these.
    steps: list[StepFields] | None = None
    encodings: list[EncodingFields] = []
    config: dict[str, Any] | None = None
    compressed: bool = False
    carried_parts: Count = 0
    carried_lost: bool = True
    # Only old formats have these.
    cast: bool = False
    adapter: AdapterFields | list[AdapterFields] | None = None
