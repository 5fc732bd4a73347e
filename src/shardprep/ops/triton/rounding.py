"""Products on the FP8 matrix units, by torch, for which the activations are rounded to e4m3 too."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import ScalingType, scaled_mm

from shardprep.ops.weight import PackedWeight

_BLOCK = 128


@triton.jit(do_not_specialize=["tokens", "padded"])
def _round(inputs, codes, scales, tokens, padded, K, run, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """Each `run` inputs of a token share a scale, at [run's number, token]."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    lanes = tl.arange(0, WIDTH)
    places = rows.to(tl.int64) * K + tl.program_id(1) * run + lanes
    peaks = tl.zeros((ROWS, WIDTH), tl.float32)
    for start in range(0, run, WIDTH):
        values = tl.load(inputs + places + start, (rows < tokens) & (start + lanes < run), 0)
        peaks = tl.maximum(peaks, tl.abs(values))
    scale = tl.maximum(tl.max(peaks, 1, keep_dims=True), 1e-20) / 448
    tl.store(scales + tl.program_id(1) * padded + rows, scale, rows < padded)
    for start in range(0, run, WIDTH):
        values = tl.load(inputs + places + start, (rows < tokens) & (start + lanes < run), 0)
        tl.store(codes + places + start, values / scale, (rows < padded) & (start + lanes < run))


def can_round(weight: PackedWeight, dtype: torch.dtype, capability: tuple[int, int]) -> bool:
    """Whether `scaled_mm` takes this weight as it is stored."""
    scales = weight.scales
    if weight.kind != "e4m3" or scales is None or not scales.is_floating_point():
        return False
    if weight.factors is not None or weight.groups is not None or weight.codes.data_ptr() % 16:
        return False
    if dtype != torch.bfloat16 and (dtype, capability) != (torch.float16, (9, 0)):
        return False
    if scales.shape[2] == 1:
        return capability >= (8, 9) and weight.inputs % 16 == weight.outputs % 16 == 0
    return (
        capability == (9, 0)
        and tuple(map(int, str(torch.version.cuda).split("."))) >= (12, 9)
        and weight.tile == (_BLOCK, _BLOCK)
        and weight.inputs % (4 * _BLOCK) == weight.outputs % _BLOCK == scales.data_ptr() % 16 == 0
    )


def multiply_rounded(inputs: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    assert weight.scales is not None
    tokens, runs, theirs = len(inputs), weight.scales.shape[2], weight.scales[0].float()
    padded = tokens + -tokens % 4
    codes = inputs.new_empty(padded, weight.inputs, dtype=torch.float8_e4m3fn)
    scales = inputs.new_empty(runs, padded, dtype=torch.float32)
    rows, width = (1, 2048) if runs == 1 else (16, _BLOCK)
    _round[-(-padded // rows), runs](
        *(inputs, codes, scales, tokens, padded, weight.inputs, weight.inputs // runs, rows, width),
        enable_fp_fusion=True,
    )
    if runs == 1:
        theirs = theirs.expand(-1, min(weight.tile[0], weight.outputs)).flatten().contiguous()
        ours, theirs = scales.view(-1, 1), theirs[: weight.outputs].view(1, -1)
        by_ours = by_theirs = ScalingType.RowWise
    else:
        ours, theirs = scales.T, theirs.T
        by_ours, by_theirs = ScalingType.BlockWise1x128, ScalingType.BlockWise128x128
    matrix = weight.codes[0].view(torch.float8_e4m3fn)
    outputs = scaled_mm(
        codes, matrix.T, ours, by_ours, theirs, by_theirs, output_dtype=inputs.dtype
    )
    return outputs[:tokens] if bias is None else outputs[:tokens].add_(bias)
