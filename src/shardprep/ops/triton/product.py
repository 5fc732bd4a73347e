"""The kernels that multiply by a packed weight, and that dequantize one.

Both take the weight as its tensors, and these:

    n_units, k_units  N / N_UNIT and K / K_UNIT, so that one compilation serves many shapes
    r, C              the tile; with `groups`, C is their run
    G, S              the columns of the scales, and of the factors
    STEP              a power of two that divides C; 0 if one scale serves the whole row
    DECODER, HALF     PTX from codes to floats, and their 16-bit type
    OFFSET            the decoder's offset, plus the zero if all codes have the same
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from shardprep.ops.triton.tiles import (
    add_splits,
    for_each_code,
    holds_exactly,
    load_codes,
    load_scales,
    minus_zeros,
    prefetch,
    widen,
)

_SIZES = ["count", "copies", "n_units", "k_units", "r", "G", "S"]


@triton.jit(do_not_specialize=_SIZES)
def multiply(
    inputs, outputs, bias, block_experts, block_pairs, count, copies,
    codes, scales, zeros, factors, groups, n_units, k_units, r, G, S,
    N_UNIT: tl.constexpr, K_UNIT: tl.constexpr, NIBBLES: tl.constexpr, DECODER: tl.constexpr,
    HALF: tl.constexpr, OFFSET: tl.constexpr, C: tl.constexpr, STEP: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """One program computes BN outputs for BM tokens of one expert.

    The weight is the left operand, since the matrix units take as few as 8 columns on the right.
    With SPLITS, each warp takes other inputs of the same rows, which fills the GPU when N is
    small, without atomics or a second launch.
    """
    N, K = n_units * N_UNIT, k_units * K_UNIT  # tells the compiler how rows are aligned
    ROW = K if not NIBBLES else (K + 1) // 2 if K_UNIT == 1 else k_units * (K_UNIT // 2)
    block = tl.program_id(0) // tl.cdiv(N, BN)
    columns = tl.program_id(0) % tl.cdiv(N, BN) * BN + tl.arange(0, BN)
    slots = tl.arange(0, BM)
    if block_experts is None:
        expert = tl.full((), 0, tl.int64)
        pairs = tl.where(block * BM + slots < count, block * BM + slots, -1)
    else:
        expert = tl.load(block_experts + block).to(tl.int64)
        if expert < 0:
            return
        if block_pairs is None:
            pairs = tl.where(slots == 0, block, -1)
        else:
            pairs = tl.load(block_pairs + block * BM + slots)

    n = tl.minimum(columns, N - 1)
    code_rows = codes + (expert * N + n[:, None]) * ROW
    input_rows = inputs + (pairs // copies).to(tl.int64)[:, None] * K
    scale_rows = (n // r * G)[:, None]
    if scales is not None:
        scales += expert * tl.cdiv(N, r) * G
    if zeros is not None:
        zeros += expert * tl.cdiv(N, r) * G
    if groups is not None:
        groups += expert * K
    if SPLITS == 1:
        first = 0
        total = tl.zeros((BN, BM), tl.float32)
    else:
        first = tl.arange(0, SPLITS)[:, None, None] * BK
        total = tl.zeros((SPLITS, BN, BM), tl.float32)

    RUNS: tl.constexpr = BK // STEP if STEP > 0 and STEP < BK else 1
    if STEP > 0:
        prefetch(scales, scale_rows, G)
        prefetch(zeros, scale_rows, G)
    # As written, the compiler decodes in the matrix units' own layout. A scale carried from one
    # turn to the next stops that, and sends every value through shared memory.
    for turn in range(tl.cdiv(K, SPLITS * BK)):
        start = turn * (SPLITS * BK) + first
        k = start + tl.arange(0, BK)
        tokens = tl.load(input_rows + k, (pairs >= 0)[:, None] & (k < K), 0)
        values = load_codes(code_rows, start, ROW, BK, NIBBLES, DECODER, HALF)
        scale, zero = total, total  # unused without a STEP
        if STEP > 0:
            scale, zero = load_scales(scales, zeros, groups, scale_rows, start, K, RUNS, STEP, C)
        values = minus_zeros(values, zero, zeros, OFFSET)
        if RUNS > 1:
            if tokens.dtype == HALF and holds_exactly(HALF, scale.dtype):
                values *= for_each_code(widen(scale).to(HALF), values)
            else:
                values = values.to(tl.float32) * for_each_code(widen(scale), values)
        values, tokens = values.to(tokens.dtype), tl.trans(tokens)
        if STEP >= BK:  # cheaper than scaling each code
            total += tl.dot(values, tokens, input_precision="ieee") * widen(scale)
        else:
            total = tl.dot(values, tokens, total, input_precision="ieee")

    if SPLITS > 1:
        total = add_splits(total)
    if scales is not None and STEP == 0:
        total *= widen(tl.load(scales + scale_rows))
    if factors is not None:
        total *= tl.load(factors + expert * S + n // (N // S))[:, None]
    if bias is not None:
        total += tl.load(bias + expert * N + n)[:, None].to(tl.float32)
    places = outputs + pairs.to(tl.int64) * N + columns[:, None]
    tl.store(places, total, (pairs >= 0) & (columns < N)[:, None])


@triton.jit(do_not_specialize=["first_row", "count", *_SIZES])
def dequantize(
    outputs, first_row, count,
    codes, scales, zeros, factors, groups, n_units, k_units, r, G, S,
    N_UNIT: tl.constexpr, K_UNIT: tl.constexpr, NIBBLES: tl.constexpr, DECODER: tl.constexpr,
    HALF: tl.constexpr, OFFSET: tl.constexpr, C: tl.constexpr, STEP: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """`count` rows of a dense weight, computed in float32 and rounded once."""
    N, K = n_units * N_UNIT, k_units * K_UNIT
    ROW = K if not NIBBLES else (K + 1) // 2 if K_UNIT == 1 else k_units * (K_UNIT // 2)
    start = tl.program_id(0) % tl.cdiv(K, BK) * BK
    rows = (tl.program_id(0) // tl.cdiv(K, BK) * BN + tl.arange(0, BN))[:, None]
    n = tl.minimum(first_row + rows, N - 1)
    code_rows = codes + n.to(tl.int64) * ROW
    values = load_codes(code_rows, start, ROW, BK, NIBBLES, DECODER, HALF)
    if STEP == 0:
        scale, zero = load_scales(scales, zeros, groups, n // r * G, 0, K, 1, 1, 1)
    else:
        RUNS: tl.constexpr = BK // STEP if STEP < BK else 1
        scale, zero = load_scales(scales, zeros, groups, n // r * G, start, K, RUNS, STEP, C)
    values = minus_zeros(values, zero, zeros, OFFSET).to(tl.float32)
    values *= for_each_code(widen(scale), values)
    if factors is not None:
        values *= tl.load(factors + n // (N // S))
    k = start + tl.arange(0, BK)
    tl.store(outputs + rows.to(tl.int64) * K + k, values, (rows < count) & (k < K))
