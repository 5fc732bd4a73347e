"""Runs a step on one rank."""

from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardprep.decode.paged.attention import Attend, AttentionSwitch, Layer, Pages
from shardprep.decode.paged.layout import PAGE, SEQUENCES, Inputs, Span, lay_out
from shardprep.parallel.lockstep.forward import unchecked

_NAME = "shardprep_paged"


class Runner:
    def __init__(
        self, model: Any, layers: list[Layer], pages: int, attend: Attend, most_tokens: int
    ) -> None:
        self.pages, self.most_tokens = pages, most_tokens
        self.capacity = (pages - 2) * PAGE  # a scheduler may ask for pages a little early
        self.method = f"continuous batching, with a cache of {self.capacity:,} tokens"
        self._model, self._attend, self._switch = model, attend, AttentionSwitch(model)
        self._spare_page = pages + 2  # past any that the ledger gives out
        self._cache = Pages(layers, self._spare_page + 1, model.device)
        # Every step's inputs go to this one place, where a CUDA graph finds them.
        numbers = 8 * most_tokens + SEQUENCES + self._spare_page + 1
        self._numbers = torch.zeros(numbers, dtype=torch.int64, device=model.device)

    def run(self, spans: list[Span]) -> Tensor:
        """[wanted tokens, vocabulary], valid until the next step."""
        size, wanted = sum(len(s.tokens) for s in spans), sum(s.wanted for s in spans)
        return self._forward(self._inputs(spans, size, max(wanted, 1)))[:wanted]

    def _inputs(self, spans: list[Span], size: int, logits: int | None = None) -> Inputs:
        layout = lay_out(spans, size, self._spare_page)
        # The table comes last, for it alone varies in length between steps of one size.
        parts = [layout.tokens, layout.positions, layout.slots, layout.wanted, layout.tiles]
        flat = np.fromiter(chain(*parts, layout.table), np.int64)
        self._numbers[: len(flat)] = torch.from_numpy(flat)
        lengths = list(map(len, parts))
        views = self._numbers.split([*lengths, len(self._numbers) - sum(lengths)])
        tokens, positions, slots, wanted, tiles, table = views
        return Inputs(tokens, positions, slots, wanted[:logits], tiles, table, spans)

    def _forward(self, inputs: Inputs) -> Tensor:
        attention = self._cache.attention(self._attend, inputs)
        with self._switch.set_to(_NAME, attention), unchecked(self._model):
            logits: Tensor = self._model(
                input_ids=inputs.tokens[None],
                position_ids=inputs.positions[None],
                logits_to_keep=inputs.wanted,
                use_cache=False,
            ).logits
        return logits[0]
