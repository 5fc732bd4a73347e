"""`shardprep plan`."""

import re
from collections import Counter
from typing import TypedDict

from shardprep.axes import Axes, cut_of
from shardprep.cuts import pieces_of
from shardprep.dtypes import NAMES, WIDTH, parse_dtype
from shardprep.errors import explaining_os_errors
from shardprep.gpus import hardware
from shardprep.planner import Item, check_tp, rank_bytes
from shardprep.prepare.model import Model, check_quantize, open_model, prepare
from shardprep.source.repository import StrPath

CONTEXT_BYTES = 10**9  # the CUDA context and NCCL's buffers
ACTIVATION_SHARE = 0.05
COMFORTABLE_TOKENS = 4096


class Option(TypedDict):
    """One tp. The last three are None when the GPUs are unknown."""

    tp: int
    rank_bytes: int  # weights on the fullest rank
    kv_bytes_per_token: int  # on the rank with the most key/value heads
    disk_bytes: int  # weights on all ranks
    fits: bool | None
    replicas: int | None
    context_tokens: int | None  # for one replica, summed over a batch


class TensorKind(TypedDict):
    name: str  # layer and expert numbers are written as *
    count: int
    dtype: str
    shape: list[int]
    axis: int | None  # None if it is copied to every rank
    rank_sizes: list[int] | None  # along that axis


class Report(TypedDict):
    model: str
    model_type: str
    dtype: str
    quantize: str | None
    weight_bytes: int
    largest_tp: int
    gpus: int | None
    gpu_bytes: int | None
    headroom_bytes: int | None
    recommended_tp: int | None
    options: list[Option]
    tensors: list[TensorKind]  # only with a tp
    notes: list[str]


@explaining_os_errors()
def plan(
    model: StrPath,
    tp: int | None = None,
    *,
    gpus: int | None = None,
    gpu_memory: int | str | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    revision: str | None = None,
) -> Report:
    """Size the shards for each tp from headers alone. Returns what `--json` prints."""
    check_quantize(quantize)
    gpus, gpu_bytes = hardware(gpus, gpu_memory)
    cast_to = None if dtype is None else parse_dtype(dtype)
    source = open_model(model, revision)
    prepared = prepare(source, cast_to, quantize, headers_only=True)
    largest = prepared.blueprint.largest_tp
    if tp is not None:
        check_tp(tp, prepared.blueprint)
    headroom = CONTEXT_BYTES + int(ACTIVATION_SHARE * gpu_bytes) if gpu_bytes else None
    usable = gpu_bytes - headroom if gpu_bytes and headroom else 0
    kinds = Counter((item.dtype, item.axes) for item in prepared.items)
    sizes = [tp] if tp else range(1, min(largest, 256) + 1)
    options = [_option(prepared, kinds, size, gpus, usable) for size in sizes]
    return Report(
        model=source.label,
        model_type=prepared.config["model_type"],
        dtype=NAMES[prepared.dtype],
        quantize=prepared.quantize,
        weight_bytes=rank_bytes(kinds, 1)[0],
        largest_tp=largest,
        gpus=gpus,
        gpu_bytes=gpu_bytes,
        headroom_bytes=headroom,
        recommended_tp=_recommend(options),
        options=options,
        tensors=_tensor_kinds(prepared.items, tp) if tp else [],
        notes=prepared.notes,
    )


def _option(
    model: Model, kinds: Counter[tuple[str, Axes]], tp: int, gpus: int | None, usable: int
) -> Option:
    weights, cache = rank_bytes(kinds, tp), [0] * tp
    for attention, layers in Counter(model.blueprint.attentions.values()).items():
        for rank in range(tp):
            heads = len(attention.heads.of_rank(rank, tp)[1])
            values = heads * attention.cached_per_head + attention.cached_on_every_rank
            cache[rank] += layers * values * WIDTH[model.dtype]
    option = Option(
        tp=tp,
        rank_bytes=max(weights),
        kv_bytes_per_token=max(cache),
        disk_bytes=sum(weights),
        fits=None,
        replicas=None,
        context_tokens=None,
    )
    if gpus:
        room = min((usable - w) // max(1, c) for w, c in zip(weights, cache, strict=True))
        option["fits"] = fits = tp <= gpus and room > 0
        option["replicas"] = gpus // tp if fits else 0
        option["context_tokens"] = room if fits else 0
    return option


def _recommend(options: list[Option]) -> int | None:
    """The most replicas that each have a comfortable context, then the most context."""

    def merit(option: Option) -> tuple[int, int]:
        tokens = option["context_tokens"] or 0
        return (option["replicas"] or 0) * (tokens >= COMFORTABLE_TOKENS), tokens

    fitting = [option for option in options if option["fits"]]
    return max(fitting, key=merit)["tp"] if fitting else None


def _tensor_kinds(items: list[Item], tp: int) -> list[TensorKind]:
    kinds = Counter(item._replace(name=re.sub(r"\.\d+(?=\.)", ".*", item.name)) for item in items)
    rows = []
    for item, count in kinds.items():
        cut = cut_of(item.axes, tp)
        shares = pieces_of(item.shape, cut, tp).shapes
        rows.append(
            TensorKind(
                name=item.name,
                count=count,
                dtype=item.dtype,
                shape=list(item.shape),
                axis=cut.axis if cut else None,
                rank_sizes=[share[cut.axis] for share in shares] if cut else None,
            )
        )
    return rows
