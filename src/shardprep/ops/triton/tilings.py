"""How a product is divided among the GPU's programs. The numbers come from sweeps on Hopper."""

from typing import NamedTuple

import torch


class Gpu(NamedTuple):
    capability: tuple[int, int]
    processors: int
    shared_bytes: int  # the most that one program may have


class Tiling(NamedTuple):
    tokens: int
    outputs: int
    inputs: int  # for each split
    splits: int
    warps: int
    stages: int


class Work(NamedTuple):
    """What the choice needs to know of a weight, and of the type that is computed in."""

    outputs: int
    inputs: int
    code_bytes: float
    step: int  # neighbouring inputs known to share a scale; 0 for all of them
    dtype: torch.dtype

    @property
    def is_slow(self) -> bool:
        """float32 has no matrix units, and a scale for every few codes fills the registers."""
        return self.dtype == torch.float32 or 0 < self.step < 8


def choose(work: Work, tokens: int, matrices: int, gpu: Gpu) -> Tiling:
    """`tokens` is about how many each of the `matrices` is multiplied with."""
    if work.is_slow:
        return Tiling(16, 32, 32, 1, 4, 2)
    outputs = matrices * work.outputs / gpu.processors
    tiling = _for_few(work, tokens, outputs) if tokens <= 16 else _for_many(work, tokens, outputs)
    while tiling.splits > 1 and work.inputs < 3 * tiling.splits * tiling.inputs:
        tiling = tiling._replace(splits=tiling.splits // 2, warps=tiling.warps // 2)
    while _shared_bytes(work, tiling) > gpu.shared_bytes:
        tiling = tiling._replace(inputs=tiling.inputs // 2)
    return tiling


def _for_few(work: Work, tokens: int, outputs: float) -> Tiling:
    """The fewer `outputs` each processor has, the more warps must share a row to keep it busy."""
    height = 8 if tokens <= 8 else 16
    if outputs * height <= 576:
        return Tiling(height, 16 if height * work.code_bytes <= 8 else 32, 128, 8, 8, 3)
    return Tiling(height, 32, 128, 4, 4, 3) if outputs <= 256 else Tiling(height, 64, 128, 1, 2, 4)


def _for_many(work: Work, tokens: int, outputs: float) -> Tiling:
    """Each block of tokens decodes the weight again: take the tallest that fills the GPU."""
    if tokens > 64 and outputs > 1024 and work.step < 64:  # longer steps need a second sum
        return Tiling(128, 128, 64, 1, 4, 3)
    for height in (128, 64, 32):
        if tokens > height // 2 and -(-tokens // height) * outputs >= 90:
            return Tiling(height, 64, 128, 1, 4, 3)
    return Tiling(32, 32, 128, 4, 4, 3)


def _shared_bytes(work: Work, tiling: Tiling) -> float:
    """The pipeline's stages, and the scales on their way between threads."""
    width = tiling.splits * tiling.inputs
    stage = width * (2 * tiling.tokens + work.code_bytes * tiling.outputs)
    scales = 4 * tiling.outputs * width / min(work.step or width, tiling.inputs)
    return (tiling.stages - 1) * stage + scales
