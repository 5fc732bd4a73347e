"""The PTX that decodes on every GPU, run here by an emulator on every code in every position."""

import ml_dtypes
import numpy as np
import pytest

from shardprep.ops.triton.ptx import decoder
from support.packed_weights import CODE_VALUES
from support.ptx import halves, run_decoder


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("kind", CODE_VALUES)
def test_every_finite_code_is_decoded_exactly(kind, dtype):
    every_byte = np.tile(np.arange(256, dtype=np.uint8), (4, 16))
    stored = np.random.default_rng(0).permuted(every_byte, axis=1).T.flatten()
    table = CODE_VALUES[kind].astype(np.float64)
    codes = stored if len(table) == 256 else np.stack([stored & 15, stored >> 4], -1).ravel()
    program, offset = decoder(kind, to_bfloat16=dtype is ml_dtypes.bfloat16)
    decoded = halves(run_decoder(program, stored.view(np.uint32)).ravel(), dtype)
    finite = np.isfinite(table[codes])
    np.testing.assert_array_equal(decoded[finite] - offset, table[codes][finite])
