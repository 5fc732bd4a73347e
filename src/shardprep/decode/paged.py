"""The server's step on one rank: many sequences' tokens in one pass, over a cache of pages."""

from bisect import bisect_left
from contextlib import nullcontext
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from shardprep.decode.attention import AttentionLayer, AttentionSwitch
from shardprep.decode.fusion import Fusion
from shardprep.decode.graphs import GraphRunner
from shardprep.ops import probe
from shardprep.ops.attention import PagedQueries, attend
from shardprep.parallel.lockstep.forward import unchecked

PAGE = 32  # tokens
SEQUENCES = 128  # in one step
GRAPH_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)
_PLAIN_STEP_TOKENS = 256


class TokenSpan(Struct, array_like=True):
    """One sequence's part in a step."""

    tokens: list[int]
    start: int  # the first one's position
    pages: list[int]  # of the whole sequence, these tokens included
    wanted: int  # how many of the last tokens need logits


class _PagedInputs(NamedTuple):
    tokens: Tensor
    positions: Tensor
    slots: Tensor  # where each token's key and value go
    wanted: Tensor  # the tokens that need logits
    queries: PagedQueries


def lay_out(
    spans: list[TokenSpan], size: int, tile_length: int, spare_page: int
) -> list[list[int]]:
    """The numbers of `_PagedInputs`, padded to as many as any step of `size` tokens can have."""
    parts: list[list[int]] = [[] for _ in range(6)]
    tokens, positions, slots, wanted, tiles, table = parts
    for span in spans:
        first, count = len(tokens), len(span.tokens)
        tokens += span.tokens
        positions += range(span.start, span.start + count)
        slots += [span.pages[at // PAGE] * PAGE + at % PAGE for at in positions[first:]]
        wanted += range(first + count - span.wanted, first + count)
        for done in range(0, count, tile_length):
            tiles += first + done, min(tile_length, count - done), span.start + done, len(table)
        table += span.pages
    # Padding attends to the spare page, so that it too is made of finite numbers.
    for first in range(len(tokens), size, tile_length):
        tiles += first, min(tile_length, size - first), 0, len(table)
    table.append(spare_page)
    slots += [spare_page * PAGE] * (size - len(slots))
    for part, length in (tokens, size), (positions, size), (wanted, min(size, SEQUENCES)):
        part += [0] * (length - len(part))
    tiles += [0] * (4 * min(size, size // tile_length + SEQUENCES + 1) - len(tiles))
    return parts


class PagedRunner:
    """With graphs, a step is fused, and replayed as the graph of the next larger size."""

    def __init__(
        self, model: Any, layers: list[AttentionLayer], pages: int, uses_graphs: bool
    ) -> None:
        self.pages, self.capacity = pages, pages * PAGE
        self.most_tokens = GRAPH_SIZES[-1] if uses_graphs else _PLAIN_STEP_TOKENS
        self.method = f"continuous batching, with a cache of {self.capacity:,} tokens"
        self.graphs = GraphRunner()
        self._model, self._switch = model, AttentionSwitch(model)
        self._fused = Fusion(model).applied if uses_graphs else nullcontext

        def slots(layer: AttentionLayer, size: int) -> Tensor:
            shape = (pages + 1) * PAGE, layer.key_heads, size  # the last page is spare
            return torch.zeros(shape, dtype=layer.dtype, device=model.device)

        self._cache = [
            (one, slots(one, one.key_size), slots(one, one.value_size)) for one in layers
        ]
        # Every step's inputs go to this one place, where a graph finds them.
        numbers = 8 * self.most_tokens + pages + 1
        self._numbers = torch.zeros(numbers, dtype=torch.int64, device=model.device)

    def run(self, spans: list[TokenSpan]) -> Tensor:
        """[wanted tokens, vocabulary], valid until the next step."""
        size, wanted = sum(len(s.tokens) for s in spans), sum(s.wanted for s in spans)
        padded = GRAPH_SIZES[bisect_left(GRAPH_SIZES, size)]
        if padded not in self.graphs or wanted > SEQUENCES:
            return self._forward(self._inputs(spans, size, max(wanted, 1)))[:wanted]
        self._inputs(spans, padded)
        logits: Tensor = self.graphs.replay(padded)
        return logits[:wanted]

    def capture(self, size: int) -> None:
        inputs = self._inputs([], size)
        self._forward(inputs)  # compiles the kernels
        self.graphs.capture(size, lambda: self._forward(inputs), self._model.device)

    def _inputs(self, spans: list[TokenSpan], size: int, logits: int | None = None) -> _PagedInputs:
        tile_length = size  # plain torch takes a whole span at once
        if probe.has_triton(self._numbers.device):  # large steps are mostly prompts
            tile_length = 4 if size <= SEQUENCES else 16
        parts = lay_out(spans, size, tile_length, spare_page=self.pages)
        flat = np.fromiter(chain(*parts), np.int64)
        self._numbers[: len(flat)] = torch.from_numpy(flat)
        # The table comes last, for it alone varies in length between steps of one size.
        lengths = list(map(len, parts[:-1]))
        views = self._numbers.split([*lengths, len(self._numbers) - sum(lengths)])
        tokens, positions, slots, wanted, tiles, table = views
        queries = PagedQueries(tiles.view(-1, 4), table, tile_length)
        return _PagedInputs(tokens, positions, slots, wanted[:logits], queries)

    def _forward(self, inputs: _PagedInputs) -> Tensor:
        cache = iter(self._cache)  # layers are told apart by the order of their calls

        def attention(
            module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
        ) -> tuple[Tensor, None]:
            """Each is [1, heads, tokens, size]."""
            layer, keys, values = next(cache)
            query, key, value = (x[0].transpose(0, 1).to(layer.dtype) for x in (query, key, value))
            keys.index_copy_(0, inputs.slots, key)
            values.index_copy_(0, inputs.slots, value)
            keys, values = (x.unflatten(0, (-1, PAGE)).transpose(1, 2) for x in (keys, values))
            return attend(query, keys, values, layer.spec, inputs.queries)[None], None

        with (
            self._fused(),
            self._switch.set_to("shardprep_paged", attention),
            unchecked(self._model),
        ):
            logits: Tensor = self._model(
                input_ids=inputs.tokens[None],
                position_ids=inputs.positions[None],
                logits_to_keep=inputs.wanted,
                use_cache=False,
            ).logits
        return logits[0]
