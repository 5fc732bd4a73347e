"""Sizes the cache, picks the fastest step that the device has, and proves it on this model."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from shardprep.base.errors import ShardprepError
from shardprep.base.sizes import format_size
from shardprep.decode.paged.attention import Layer, attend_plainly
from shardprep.decode.paged.layout import PAGE, SEQUENCES, Span
from shardprep.decode.paged.runner import Runner
from shardprep.decode.paged.survey import Unsuitable, survey
from shardprep.loader.memory import free_memory, spare_bytes
from shardprep.ops.stack import has_fast_path
from shardprep.parallel.lockstep.forward import unchecked

T = TypeVar("T")

_PLAIN_STEP_TOKENS = 256
_CPU_CACHE_TOKENS = 16384
_WORKING_BYTES = 3 * 10**9  # for a step's activations and logits, and the graphs


def start_runner(
    model: Any, group: Any, context: int, cache_tokens: int | None, shares_memory: bool
) -> Runner:
    """On every rank. `shares_memory` leaves room for `generate` beside it."""
    together = partial(_together, group)
    layers = together(partial(_survey, model))
    pages = min(_gathered(group, _count_pages(model.device, layers, context, shares_memory)))
    if cache_tokens:
        _check_room(group, model.device, layers, cache_tokens)
        pages = -(-cache_tokens // PAGE) + 2
    if pages < 4:
        raise Unsuitable("no memory is left for a cache of pages")
    if has_fast_path(model.device):
        runner = _with_graphs(model, group, layers, pages)
    else:
        runner = together(partial(Runner, model, layers, pages, attend_plainly, _PLAIN_STEP_TOKENS))
    together(partial(_prove, model, runner, context))
    return runner


def _with_graphs(model: Any, group: Any, layers: list[Layer], pages: int) -> Runner:
    from shardprep.decode.paged.graphs import SIZES, GraphRunner

    runner, reason = _together(group, partial(GraphRunner, model, layers, pages)), ""
    for size in reversed(SIZES):  # the rest then fit in the memory that the largest leaves
        if why := max(_gathered(group, _together(group, partial(runner.capture, size)))):
            reason = why
            runner.graphs.pop(size, None)
    runner.method += ", as CUDA graphs" if runner.graphs else ", with no CUDA graphs"
    if reason:
        runner.method += f"{' for some sizes' if runner.graphs else ''}, since {reason}"
    return runner


def _survey(model: Any) -> list[Layer]:
    with unchecked(model):
        return survey(model)


def _gathered(group: Any, value: T) -> list[T]:
    values: list[Any] = [value] * group.size()
    if len(values) > 1:
        dist.all_gather_object(values, value, group=group)
    return values


def _together(group: Any, trial: Callable[[], T]) -> T:
    reason = ""
    try:
        result = trial()
    except Unsuitable as error:
        reason = str(error)
    except Exception as error:  # such as Triton's, on a machine with no C compiler
        reason = f"the paged step failed ({type(error).__name__}: {error!s:.300})"
    if reason := max(_gathered(group, reason)):
        raise Unsuitable(reason)
    return result


def _token_bytes(layers: list[Layer]) -> int:
    return sum(layer.bytes_per_token for layer in layers)


def _count_pages(device: torch.device, layers: list[Layer], context: int, shares: bool) -> int:
    spare = spare_bytes(0, free_memory(device), device)
    if device.type == "cpu":
        room, useful = spare // 2, _CPU_CACHE_TOKENS
    else:
        room = spare // 2 if shares else max(spare // 2, spare * 9 // 10 - _WORKING_BYTES)
        useful = SEQUENCES * context
    return min(room // _token_bytes(layers), useful + 2 * PAGE) // PAGE


def _check_room(group: Any, device: torch.device, layers: list[Layer], tokens: int) -> None:
    each, spare = _token_bytes(layers), spare_bytes(0, free_memory(device), device)
    each, spare = min(_gathered(group, (each, spare)), key=lambda rank: rank[1] / rank[0])
    if tokens * each > spare:
        raise ShardprepError(
            f"{tokens:,} tokens x {format_size(each)} make a cache of {format_size(tokens * each)} "
            f"on a rank that has {format_size(spare)} to spare. Lower --cache-tokens, or omit it."
        )


def _prove(model: Any, runner: Runner, context: int) -> None:
    """Two sequences, interleaved over several steps, must get the logits that each gets alone."""
    length, vocabulary = min(12, context), model.config.get_text_config().vocab_size
    seeded = torch.Generator().manual_seed(0)
    ids = torch.randint(min(vocabulary, 400), (2, length), generator=seeded, device="cpu")
    with unchecked(model):
        expected = model(input_ids=ids.to(model.device), use_cache=False).logits.float()
    steps: list[Tensor] = []
    cuts = [0, *range(length // 2, length + 1)]
    for start, stop in pairwise(cuts):
        spans = [Span(ids[row, start:stop].tolist(), start, [row], stop - start) for row in (0, 1)]
        steps.append(runner.run(spans).unflatten(0, (2, -1)).to(torch.float32, copy=True))
    errors = (torch.cat(steps, 1) - expected).norm(dim=-1) / expected.norm(dim=-1)
    # The median, since in half precision a mixture routes the odd token differently.
    typical = float(errors[:, length // 2 :].median())
    if not typical < (1e-3 if model.dtype == torch.float32 else 0.2):
        raise Unsuitable(f"the paged step's logits differ from its own by {typical:.1%}")
