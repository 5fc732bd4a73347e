"""The planned reads give what NumPy's slicing gives, from pieces that are all needed."""

import random
from itertools import pairwise

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from shardprep.geometry import cuts
from shardprep.geometry.axes import Even, Heads, KeyValue, Packed, Query, cut_of, shape_of
from shardprep.geometry.cuts import Cut, pieces_of
from shardprep.geometry.reads import plan_reads, selection_of


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(cuts, "BLOCK_ELEMENTS", 24)
    for _ in range(2):
        pieces_of.cache_clear()
        plan_reads.cache_clear()
        if not _:
            yield


def random_ranges(chance, size):
    if chance.random() < 0.4:
        return ((0, size),)
    ends = sorted(chance.choices(range(size + 1), k=2 * chance.randint(1, 3)))
    return tuple(zip(ends[::2], ends[1::2], strict=True))


def random_cut(chance, shape, tp):
    """Every index is on some rank, and some are on several."""
    axis = chance.randrange(len(shape))
    ends = [0, *sorted(chance.choices(range(shape[axis] + 1), k=2 * tp)), shape[axis]]
    owners = [{chance.randrange(tp), chance.randrange(tp)} for _ in ends]
    spans = list(zip(pairwise(ends), owners, strict=False))
    return Cut(axis, tuple(tuple(s for s, own in spans if rank in own) for rank in range(tp)))


def sliced(whole, selection):
    indices = [[i for start, stop in ranges for i in range(start, stop)] for ranges in selection]
    return whole[np.ix_(*(np.array(one, int) for one in indices))] if indices else whole


@pytest.mark.parametrize("seed", range(10))
def test_against_numpy(seed, small_blocks):
    chance = random.Random(seed)
    for _ in range(300):
        shape = tuple(chance.choice([0, 1, *range(2, 12)]) for _ in range(chance.randrange(5)))
        whole, tp = np.arange(np.prod(shape, dtype=int)).reshape(shape), chance.randint(1, 5)
        cut = random_cut(chance, shape, tp) if shape and chance.random() < 0.8 else None
        wanted, longest = (
            tuple(random_ranges(chance, size) for size in shape),
            chance.randint(1, 99),
        )
        expected, pieces = sliced(whole, wanted), pieces_of(shape, cut, tp)
        target, writes, read = np.full(expected.shape, -1), np.zeros(expected.shape, int), []
        for run in plan_reads(shape, cut, tp, wanted, chance.randrange(tp), longest):
            blocks = range(run.block, run.block + len(run.sizes) + 1)
            ends = [pieces.offset(run.rank, block) for block in blocks]
            assert ends[0] == run.start and np.diff(ends).tolist() == list(run.sizes)
            assert sum(run.sizes) <= longest or np.count_nonzero(run.sizes) == 1
            share = sliced(whole, selection_of(shape, cut, run.rank))
            data = share.reshape(-1)[ends[0] : ends[-1]].copy()
            for move in run.moves:
                assert run.start <= move.source <= ends[-1] - run.extent(move)
                box = tuple(slice(a, a + n) for a, n in zip(move.target, move.shape, strict=True))
                strides = [stride * data.itemsize for stride in run.strides]
                target[box] = as_strided(data[move.source - run.start :], move.shape, strides)
                writes[box] += 1
            for start, stop in pairwise(ends):
                if stop > start:
                    assert np.isin(share.reshape(-1)[start:stop], expected).any()
                    read.append((run.rank, start))
        assert np.array_equal(target, expected) and (writes == 1).all()
        assert len(read) == len(set(read))


HEADS = Heads(32, 4)
FUSED = Packed((Query(HEADS, 128), KeyValue(HEADS, 128), KeyValue(HEADS, 128)))


@pytest.mark.parametrize("axes", [(FUSED, 4096), (4096, FUSED), (8, 512, Even(2048))])
def test_a_ranks_own_share_is_read_in_order_and_moved_whole(axes):
    shape, cut = shape_of(axes), cut_of(axes, 8)
    (run,) = plan_reads(shape, cut, 8, selection_of(shape, cut, 5), 5, 2**30)
    assert (run.rank, run.start) == (5, 0)
    assert [move.shape for move in run.moves] == [pieces_of(shape, cut, 8).shapes[5]]


@pytest.mark.parametrize("axes", [(FUSED, 4096), (4096, Even(14336)), (4096,)])
def test_half_the_tp_reads_only_its_own_two_ranks(axes):
    shape = shape_of(axes)
    wanted = selection_of(shape, cut_of(axes, 4), 1)
    assert {run.rank for run in plan_reads(shape, cut_of(axes, 8), 8, wanted, 2, 2**23)} <= {2, 3}
