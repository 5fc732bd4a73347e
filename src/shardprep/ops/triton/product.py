"""The kernels that multiply by a packed weight, and that dequantize one.

Both take the weight as its tensors, and these:

    n_units, k_units  N / N_UNIT and K / K_UNIT, so that one compilation serves many shapes
    r, C              the tile; with `groups`, C is their run
    G, S              the columns of the scales, and of the factors
    STEP              a power of two that divides C; 0 if one scale serves the whole row
    DECODER, HALF     PTX from codes to floats, and their 16-bit type
    OFFSET            the decoder's offset, plus the zero if all codes have the same
"""

import triton
import triton.language as tl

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


# Device functions on one tile of the weight: [rows, k], or [splits, rows, k].


@triton.jit
def load_codes(
    rows, start, ROW, WIDTH: tl.constexpr, NIBBLES: tl.constexpr, DECODER: tl.constexpr,
    HALF: tl.constexpr,
):  # fmt: skip
    """Inputs `start` to `start + WIDTH` of the rows, which are ROW long as stored."""
    if DECODER is None:
        k = start + tl.arange(0, WIDTH)
        codes = tl.load(rows + k, k < ROW, 0)
    elif NIBBLES:
        k = start // 2 + tl.arange(0, WIDTH // 2)
        packed = tl.load(rows + k, k < ROW, 0)
        pairs = tl.inline_asm_elementwise(DECODER, "=r,=r,=r,=r,r", [packed], tl.int32, True, 4)
        first, second = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.int16, tl.int16), True, 1
        )
        codes = tl.interleave(first, second).to(HALF, bitcast=True)
    else:
        k = start + tl.arange(0, WIDTH)
        packed = tl.load(rows + k, k < ROW, 0)
        codes = tl.inline_asm_elementwise(DECODER, "=r,=r,r", [packed], tl.int16, True, 4)
        codes = codes.to(HALF, bitcast=True)
    return codes


@triton.jit
def load_scales(
    scales, zeros, groups, rows, start, K, COUNT: tl.constexpr, STEP: tl.constexpr, C: tl.constexpr
):
    """The scales and zeros, as stored, of COUNT runs of STEP inputs. `rows` are offsets."""
    run = start // STEP + tl.arange(0, COUNT)
    inside = run < (K + STEP - 1) // STEP
    places = rows + (
        run // (C // STEP) if groups is None else tl.load(groups + run * STEP, inside, 0)
    )
    scale = tl.load(scales + places, inside, 0)
    return scale, scale if zeros is None else tl.load(zeros + places, inside, 0)


@triton.jit
def widen(scale):
    """To float32. Unsigned bytes are exponents, and signed ones stand for e4m3."""
    if scale.dtype == tl.uint8:
        wide = tl.maximum(scale.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif scale.dtype == tl.int8:
        bits = (scale.to(tl.int32) << 20) & -0x78100000  # keeps bits 31 and 26 to 20
        wide = bits.to(tl.float32, bitcast=True) * 2.0**120
    else:
        wide = scale.to(tl.float32)
    return wide


@triton.constexpr_function
def holds_exactly(half, stored):
    """Whether a 16-bit type has every value of a scale stored so."""
    return stored in (half, tl.int8) or (stored == tl.uint8 and half == tl.bfloat16)


@triton.jit
def for_each_code(runs, codes):
    """Repeats each element along the last axis, to the shape of `codes`.

    Even a single one: after a plain broadcast, the compiler decodes through shared memory.
    """
    if runs.shape[-1] == codes.shape[-1]:
        each = runs
    else:
        places = tl.arange(0, codes.shape[-1] // runs.shape[-1])
        each = tl.broadcast(tl.expand_dims(runs, -1), places)[0].reshape(codes.shape)
    return each


@triton.jit
def minus_zeros(codes, zero, zeros, OFFSET: tl.constexpr):
    """Exact in the codes' 16-bit type."""
    if zeros is not None:
        codes -= for_each_code((zero.to(tl.float32) + OFFSET).to(codes.dtype), codes)
    elif OFFSET != 0:
        codes -= tl.full((), OFFSET, tl.float32).to(codes.dtype)
    return codes


@triton.jit
def prefetch(table, rows, G):
    """Scales are too narrow for the compiler's pipeline, so the loop would wait for memory."""
    if table is not None:
        LINE: tl.constexpr = 1024 // table.dtype.element_ty.primitive_bitwidth
        places = table + rows + tl.minimum(tl.arange(0, 8) * LINE, G - 1)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [places], tl.int32, False, 1)


@triton.jit
def add_splits(totals):
    """Over the first axis. `tl.sum` takes microseconds across warps; this is one exchange."""
    flat = totals.permute(1, 2, 0).reshape(totals.numel)
    for _ in tl.static_range(4):
        if flat.numel > totals.numel // totals.shape[0]:
            even, odd = flat.reshape(flat.numel // 2, 2).split()
            flat = even + odd
    return flat.reshape(totals.shape[1], totals.shape[2])
