"""The streaming transpose, which the kernel layout and MXFP4 sources use."""

import math
import random

import numpy as np
import pytest

from shardprep.base.dtypes import NUMPY, WIDTH
from shardprep.geometry import cuts
from shardprep.storage.local.file import LocalFile
from shardprep.tensors import transposed
from shardprep.tensors.stored import Stored


@pytest.mark.parametrize("seed", range(100))
def test_equals_numpys_from_any_block(seed, monkeypatch, tmp_path):
    chance = random.Random(seed)
    monkeypatch.setattr(cuts, "BLOCK_ELEMENTS", chance.choice([1, 50, 1000]))
    monkeypatch.setattr(transposed, "_BAND_BYTES", chance.choice([1, 300, 3000, 2**22]))
    dtype = chance.choice(["U8", "U16", "U32", "U64"])
    outer = [chance.randint(1, 3) for _ in range(chance.randint(0, 1))]
    shape = (*outer, chance.randint(1, 90), chance.randint(1, 40))
    (tmp_path / "data").write_bytes(data := chance.randbytes(math.prod(shape) * WIDTH[dtype]))
    tensor = transposed.Transposed(Stored(dtype, shape, LocalFile(tmp_path / "data"), 0))
    expected = np.frombuffer(data, NUMPY[dtype]).reshape(shape).swapaxes(-1, -2)
    assert np.array_equal(tensor.whole(), expected)
    first = chance.randrange(tensor.rows) // tensor.step
    rest = np.concatenate([block.copy() for block in tensor.blocks(first)])
    assert np.array_equal(rest, expected.reshape(tensor.rows, -1)[first * tensor.step :])
