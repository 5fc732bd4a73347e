"""Device functions on one tile of a packed weight: [rows, k], or [splits, rows, k]."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def load_codes(
    rows,
    start,
    ROW,
    WIDTH: tl.constexpr,
    NIBBLES: tl.constexpr,
    DECODER: tl.constexpr,
    HALF: tl.constexpr,
):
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
