"""Runs the few PTX instructions of the kernels' decoders on numpy arrays."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np


def _prmt(low, high, selector):
    both, result = low | high << 32, 0
    for place in range(4):
        choice = selector >> 4 * place & 15
        byte = both >> 8 * (choice & 7) & 255
        result |= np.where(choice & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


def _lop3(a, b, c, table):
    rows = [row for row in range(8) if table >> row & 1]
    return sum((a if r & 4 else ~a) & (b if r & 2 else ~b) & (c if r & 1 else ~c) for r in rows)


def halves(words, dtype):
    return np.atleast_1d(words).astype(np.uint32).view(dtype).astype(np.float64)


def _fma(dtype):
    def run(*operands):
        a, b, c = (halves(words, dtype) for words in np.broadcast_arrays(*operands))
        return (a * b + c).astype(dtype).view(np.uint32)

    return run


_INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "shl.b32": np.left_shift,
    "shr.u32": np.right_shift,
    "and.b32": np.bitwise_and,
    "xor.b32": np.bitwise_xor,
    "prmt.b32": _prmt,
    "lop3.b32": _lop3,
    "fma.rn.f16x2": _fma(np.float16),
    "fma.rn.bf16x2": _fma(ml_dtypes.bfloat16),
}


def run_decoder(program, words):
    """[words, results]. The program's last operand is its input."""
    count = 4 if "$4" in program else 2
    registers = {f"${count}": words.astype(np.uint64)}
    for line in program.split("; ")[1:-1]:
        name, target, *operands = line.replace(",", "").split()
        values = [np.uint64(int(x, 0)) if x[0].isdigit() else registers[x] for x in operands]
        registers[target] = np.asarray(_INSTRUCTIONS[name](*values), np.uint64) & 0xFFFFFFFF
    return np.stack([registers[f"${index}"] for index in range(count)], -1).astype(np.uint32)


def inline_asm(builder, program, constraints, operands, types, is_pure, pack):
    """For Triton's interpreter, which runs no PTX itself."""
    data = np.ascontiguousarray(operands[0].data)
    if program.startswith("prefetch"):
        results = [np.zeros(data.shape, np.int32)]
    elif program.startswith("mov.b32 {"):
        results = [data.astype(np.int16), (data >> 16).astype(np.int16)]
    else:
        words = run_decoder(program, data.view(np.uint32).ravel())
        results = [words.view(np.int32 if "$4" in program else np.int16).reshape(data.shape)]
    handles = [type(operands[0])(x, t.scalar) for x, t in zip(results, types, strict=True)]
    return SimpleNamespace(get_result=handles.__getitem__)
