"""A step on a GPU: fused, and replayed as the CUDA graph of the next larger size."""

from bisect import bisect_left
from typing import Any

import torch
from torch import Tensor

from shardprep.decode.capture import Uncapturable, capture
from shardprep.decode.fusing.fusion import Fusion
from shardprep.decode.paged.attention import Layer
from shardprep.decode.paged.kernel import attend_in_tiles
from shardprep.decode.paged.layout import SEQUENCES, Inputs, Span
from shardprep.decode.paged.runner import Runner

SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)


class GraphRunner(Runner):
    def __init__(self, model: Any, layers: list[Layer], pages: int) -> None:
        self._fusion = Fusion(model)
        super().__init__(model, layers, pages, attend_in_tiles, SIZES[-1])
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def run(self, spans: list[Span]) -> Tensor:
        size = SIZES[bisect_left(SIZES, sum(len(span.tokens) for span in spans))]
        wanted = sum(span.wanted for span in spans)
        if size not in self.graphs or wanted > SEQUENCES:
            return super().run(spans)
        self._inputs(spans, size)
        graph, logits = self.graphs[size]
        graph.replay()
        return logits[:wanted]

    def capture(self, size: int) -> str:
        """Why steps of this size can't be a graph, if they can't."""
        inputs = self._inputs([], size)
        self._forward(inputs)  # compiles the kernels
        pool = next((graph.pool() for graph, _ in self.graphs.values()), None)
        try:
            self.graphs[size] = capture(lambda: self._forward(inputs), self._model.device, pool)
        except Uncapturable as reason:
            return str(reason)
        return ""

    def _forward(self, inputs: Inputs) -> Tensor:
        with self._fusion.applied():
            return super()._forward(inputs)
