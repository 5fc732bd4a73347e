"""One weight's products on a GPU: the path for each number of tokens, and its launches."""

from functools import cache
from math import gcd
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from shardprep.ops.triton import product, ptx
from shardprep.ops.triton.rounding import can_round, multiply_rounded
from shardprep.ops.triton.sorting import reorder, sort_into_blocks
from shardprep.ops.triton.tilings import Gpu, Tiling, Work, choose
from shardprep.ops.weight import PackedWeight, Routing

MOST_FUSED_TOKENS = 128  # beyond it, cuBLAS makes up for writing the weight out
MOST_SLOW_TOKENS = 16  # the same, where the fused kernel is slow
FEWEST_ROUNDED_TOKENS = 33
MOST_UNSORTED_PAIRS = 16  # so few seldom share an expert, and each gets a block of its own
PIECE_BYTES = 2**28  # of a weight that is written out


@cache
def _gpu(device: torch.device) -> Gpu:
    found: Any = torch.cuda.get_device_properties(device)
    capability = (found.major, found.minor)
    return Gpu(capability, found.multi_processor_count, found.shared_memory_per_block_optin)


class Launcher:
    """For one type of activations."""

    def __init__(
        self, weight: PackedWeight, order: Tensor | None, dtype: torch.dtype, may_round: bool
    ) -> None:
        self._weight, self._order, self._gpu = weight, order, _gpu(weight.codes.device)
        self._rounds = may_round and can_round(weight, dtype, self._gpu.capability)
        self._for_multiplying = _describe(weight, to_bfloat16=dtype == torch.bfloat16)
        self._for_dequantizing = _describe(weight, to_bfloat16=False)
        code_bytes = weight.codes.element_size() / weight.codes_per_byte
        step = self._for_multiplying[-1]
        self._work = Work(weight.outputs, weight.inputs, code_bytes, step, dtype)

    def __call__(self, inputs: Tensor, bias: Tensor | None, routing: Routing | None) -> Tensor:
        inputs, bias = inputs.contiguous(), None if bias is None else bias.contiguous()
        if self._order is not None:
            inputs = reorder(inputs, self._order, routing)
        if routing is not None:
            pairs = len(routing.chosen)
            # Twice the mean, since experts are chosen unevenly and a second block costs more.
            tokens = 1 if pairs <= MOST_UNSORTED_PAIRS else -(-2 * pairs // routing.experts)
            tiling = choose(self._work, tokens, min(pairs, routing.experts), self._gpu)
            return self._fused(inputs, bias, routing, tiling)
        if self._rounds and len(inputs) >= FEWEST_ROUNDED_TOKENS:
            return multiply_rounded(inputs, self._weight, bias)
        if len(inputs) > (MOST_SLOW_TOKENS if self._work.is_slow else MOST_FUSED_TOKENS):
            return self._written_out(inputs, bias)
        return self._fused(inputs, bias, None, choose(self._work, len(inputs), 1, self._gpu))

    def _fused(
        self, inputs: Tensor, bias: Tensor | None, routing: Routing | None, tiling: Tiling
    ) -> Tensor:
        count, experts, pairs = len(inputs), None, None
        if routing is None:
            blocks = -(-count // tiling.tokens)
        else:
            count = len(routing.chosen)
            if count <= MOST_UNSORTED_PAIRS:
                experts = routing.chosen.contiguous()
            else:
                experts, pairs = sort_into_blocks(routing, tiling.tokens)
            blocks = len(experts)
        outputs = inputs.new_empty(count, self._work.outputs)
        product.multiply[(blocks * -(-self._work.outputs // tiling.outputs),)](
            *(inputs, outputs, bias, experts, pairs, count, count // len(inputs)),
            *(*self._for_multiplying, *tiling[:4]),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            enable_fp_fusion=True,
        )
        return outputs

    def _written_out(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        weight = self._weight
        if weight.scales is None:
            return torch.nn.functional.linear(inputs, weight.codes[0].to(inputs.dtype), bias)
        pieces = -(-weight.outputs * weight.inputs * inputs.element_size() // PIECE_BYTES)
        height = min(weight.outputs, -(-weight.outputs // (pieces * 256)) * 256)
        outputs = inputs.new_empty(len(inputs), weight.outputs)
        room = inputs.new_empty(height, weight.inputs)
        for first in range(0, weight.outputs, height):
            values, rows = room[: weight.outputs - first], slice(first, first + height)
            programs = -(-len(values) // 16) * -(-weight.inputs // 512)
            product.dequantize[(programs,)](
                values, first, len(values), *self._for_dequantizing, 16, 512, enable_fp_fusion=True
            )
            if bias is None:
                torch.mm(inputs, values.T, out=outputs[:, rows])
            else:
                torch.addmm(bias[rows], inputs, values.T, out=outputs[:, rows])
        return outputs


def _describe(weight: PackedWeight, to_bfloat16: bool) -> tuple[Any, ...]:
    """The kernels' arguments from `codes` to `STEP`."""
    codes, scales, zeros, factors = weight.codes, weight.scales, weight.zeros, weight.factors
    program, offset, width, step = None, 0, 0, 0
    if scales is not None:
        codes = codes.view(torch.uint8)
        program, offset = ptx.decoder(weight.kind, to_bfloat16)
        if scales.dtype == torch.float8_e4m3fn:  # a type that Triton refuses on Ampere
            scales = scales.view(torch.int8)
        if weight.groups is not None:
            width = step = weight.run
        elif weight.tile[1] < weight.inputs:
            width, step = weight.tile[1], gcd(weight.tile[1], 1024)
        elif isinstance(zeros, Tensor):  # which the kernels read only beside a run's scale
            width, step = 2**30, 1024
    if isinstance(zeros, int):
        offset += zeros
        zeros = None
    n_unit, k_unit = 8 if weight.outputs % 8 == 0 else 1, gcd(weight.inputs, 32)
    return (
        *(codes, scales, zeros, factors, weight.groups),
        *(weight.outputs // n_unit, weight.inputs // k_unit, min(weight.tile[0], weight.outputs)),
        *(0 if scales is None else scales.shape[2], 1 if factors is None else factors.shape[1]),
        *(n_unit, k_unit, weight.codes_per_byte == 2, program),
        *(tl.bfloat16 if to_bfloat16 else tl.float16, offset, width, step),
    )
