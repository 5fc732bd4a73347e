"""Element types, named by their safetensors codes."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from shardprep.base.errors import UsageError

Array = NDArray[Any]

NUMPY: dict[str, np.dtype[Any]] = {
    "F64": np.dtype("<f8"),
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "I64": np.dtype("<i8"),
    "I32": np.dtype("<i4"),
    "I16": np.dtype("<i2"),
    "I8": np.dtype("i1"),
    "U64": np.dtype("<u8"),
    "U32": np.dtype("<u4"),
    "U16": np.dtype("<u2"),
    "U8": np.dtype("u1"),
    "BOOL": np.dtype("?"),
}
WIDTH = {code: dtype.itemsize for code, dtype in NUMPY.items()}
FLOATS = ("F16", "BF16", "F32", "F64")
CODES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32"}  # what a model can run in
NAMES = {code: name for name, code in CODES.items()}


def parse_dtype(dtype: object) -> str:
    """The code for "bfloat16" or torch.bfloat16."""
    name = str(dtype).removeprefix("torch.")
    if name not in CODES:
        raise UsageError(f"dtype {name} is not supported. Use {', '.join(CODES)}.")
    return CODES[name]


def raw_bytes(array: Array) -> memoryview:
    """The memory of a contiguous array. ml_dtypes arrays refuse the buffer protocol directly."""
    return array.reshape(-1).view(np.uint8).data


def as_bits(array: Array) -> Array:
    """The same memory as unsigned integers, which numpy copies and compares fastest."""
    return array.view(f"u{array.itemsize}")
