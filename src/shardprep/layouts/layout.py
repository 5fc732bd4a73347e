"""Each part's name, header and offsets, all computed from the plan before any data moves."""

import json
import re
from dataclasses import dataclass
from typing import Any

from shardprep.base.checksums import DIGEST_BYTES
from shardprep.base.dtypes import WIDTH
from shardprep.geometry.plan import Layout, Plan

RECEIVER = "shard"
DEEPSPEED_JSON = "ds_inference_config.json"

_RANK_FILE = "rank-{rank:02}/part-{part:05}"
DEFAULT = Layout("default", _RANK_FILE + ".safetensors", f"{RECEIVER}.", has_digest=True)
KERNEL = Layout("kernel", _RANK_FILE + ".safetensors", "", has_digest=True)
KERNEL_PT = Layout("kernel-pt", _RANK_FILE + ".pt", "", has_digest=False)
MERGED = Layout("merged", "model-{number:05}-of-{parts:05}.safetensors", "", has_digest=False)
SHARD_LAYOUTS = {layout.name: layout for layout in (DEFAULT, KERNEL, KERNEL_PT)}


@dataclass(frozen=True)
class Part:
    name: str
    header: bytes  # with its length in front
    offsets: dict[int, int]  # entry index -> position in the file, in the file's order
    size: int


def part_name(plan: Plan, rank: int, part: int) -> str:
    return plan.layout.file_name.format(
        rank=rank, part=part, number=part + 1, parts=len(plan.parts)
    )


def part_names(plan: Plan, rank: int | None = None) -> list[str]:
    """Of one rank, or of all: part by part, and rank by rank within a part."""
    ranks = range(plan.tp) if rank is None else [rank]
    return [part_name(plan, rank, part) for part in range(len(plan.parts)) for rank in ranks]


def is_part_name(name: str) -> bool:
    """In any layout."""
    layouts = (*SHARD_LAYOUTS.values(), MERGED)
    patterns = (re.sub(r"\{.*?\}", r"\\d+", layout.file_name) for layout in layouts)
    return re.fullmatch("|".join(patterns), name) is not None


def digest_name(part: int) -> str:
    return f"digest.{part:05}"


def lay_out_part(plan: Plan, rank: int, part: int) -> Part:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offsets, end = {}, 0

    def add(name: str, dtype: str, shape: tuple[int, ...], size: int) -> int:
        line = {"dtype": dtype, "shape": shape, "data_offsets": (end, end + size)}
        header[plan.layout.prefix + name] = line
        return end + size

    # safetensors allows no padding; widest types first keeps every tensor aligned.
    for index in sorted(plan.parts[part], key=lambda index: -WIDTH[plan.entries[index].dtype]):
        entry = plan.entries[index]
        pieces, offsets[index] = entry.pieces(plan.tp), end
        size = pieces.sizes[rank] * WIDTH[entry.dtype]
        end = add(entry.name, entry.dtype, pieces.shapes[rank], size)
    if plan.layout.has_digest:
        end = add(digest_name(part), "U8", (DIGEST_BYTES,), DIGEST_BYTES)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    start = 8 + len(text)
    return Part(
        part_name(plan, rank, part),
        len(text).to_bytes(8, "little") + text,
        {index: start + offset for index, offset in offsets.items()},
        start + end,
    )


def deepspeed_json(plan: Plan) -> dict[str, Any]:
    common = {"type": "ds_model", "version": 1.0}
    if plan.layout is DEFAULT:
        return common | {"checkpoints": [name.partition("/")[2] for name in part_names(plan, 0)]}
    files = {"non_tp": [], "tp": part_names(plan)}
    return common | {"parallelization": "tp", "tp_size": plan.tp, "checkpoints": files}
