"""Conversions of tensors that span several blocks, which no tiny model has."""

import numpy as np
import pytest

from shardprep.families.blueprint import Blueprint
from shardprep.families.forms import InterleavedQkv, Separate, Stacked
from shardprep.prepare.forms import as_described, as_usually_stored
from shardprep.tensors.tensor import Tensor


class InMemory(Tensor):
    def __init__(self, values):
        super().__init__("F32", values.shape, None)
        self._rows = values.reshape(self.rows, self.width)

    def blocks(self, first=0):
        for row, block in self.buffers(first):
            block[...] = self._rows[row : row + len(block)]
            yield block


def numbered(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def converted(form, **stored):
    blueprint = Blueprint(tie_head=False, forms=[form])
    described = as_described(blueprint, {name: InMemory(v) for name, v in stored.items()})
    return described, as_usually_stored(blueprint, described)


def test_interleaved_heads_that_straddle_blocks():
    fused = numbered(3 * 1152, 1152)
    described, restored = converted(InterleavedQkv("w", ("q", "k", "v"), fused.shape, 72), w=fused)
    key = fused[1152:2304].reshape(16, 72, -1)
    expected = np.concatenate([key[:, ::2], key[:, 1::2]], axis=1).reshape(1152, -1)
    assert described["k"].step % 72 and np.array_equal(described["k"].whole(), expected)
    assert np.array_equal(next(described["k"].blocks(1)), expected[described["k"].step :])
    assert np.array_equal(restored["w"].whole(), fused)


def test_a_transposed_stack():
    stack = numbered(2, 1400, 1100)
    form = Stacked("w", tuple("abcd"), stack.shape, may_be_transposed=True)
    described, restored = converted(form, w=stack.swapaxes(1, 2).copy())
    assert np.array_equal(described["d"].whole(), stack[1, 700:])
    assert np.array_equal(restored["w"].whole(), stack)


@pytest.mark.parametrize("names", ["q", "qkw"])
def test_a_weight_stored_in_part_or_twice_is_left_for_matching_to_report(names):
    form = Separate(("q", "k"), "w", ((2, 1, 4), (2, 1, 4)))
    blueprint = Blueprint(tie_head=False, forms=[form])
    stored = {name: InMemory(numbered(2, 1, 4)) for name in names}
    assert as_described(blueprint, stored) == stored
