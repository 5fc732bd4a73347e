"""Whatever the sizes, gaps and dtypes, every tensor gets exactly its own bytes."""

import random
from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch
import xxhash

from shardprep.base.errors import ShardprepError
from shardprep.loader import batches
from shardprep.loader.batches import Copy
from shardprep.loader.transfer import Transfer

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int8]
BATCH = 1024


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(batches, "BATCH_BYTES", BATCH)


class Source:
    def __init__(self):
        self.data, self.reads = bytearray(), []

    def append(self, tensor, gap=0):
        """Returns the tensor's offset."""
        self.data += bytes(gap + -(len(self.data) + gap) % tensor.itemsize)
        self.data += tensor.view(torch.uint8).numpy().tobytes()
        return len(self.data) - tensor.nbytes

    def __call__(self, buffer, offset):
        self.reads.append(len(buffer))
        buffer[:] = np.frombuffer(self.data[offset : offset + len(buffer)], np.uint8)
        return buffer


def whole(dtype, target, read, offset=0):
    sizes = [len(target) * dtype.itemsize]
    return [Copy("weight", dtype, read, offset, sizes, None, (1,), [(target, 0)])]


def random_sizes(chance, stored):
    """Some are empty, and some larger than a batch."""
    cuts = sorted(chance.choices(range(len(stored) + 1), k=chance.randrange(4)))
    return [stored.itemsize * (stop - start) for start, stop in pairwise((0, *cuts, len(stored)))]


@pytest.mark.parametrize("seed", range(30))
def test_random_tensors_arrive_whole_with_their_hashes(seed):
    chance, sources, cases = random.Random(seed), [Source(), Source()], []
    generator = torch.Generator().manual_seed(seed)
    for _ in range(60):
        count = chance.choice([1, 3, chance.randrange(1, 100), chance.randrange(1, 3000)])
        stored = torch.randint(-99, 99, (count,), generator=generator).to(chance.choice(DTYPES))
        dtype = chance.choice([stored.dtype, stored.dtype, *DTYPES[:4]])
        target = torch.full((count,), 127, dtype=dtype, device=DEVICE)
        source = sources[chance.random() < 0.2]
        offset = source.append(stored, gap=chance.choice([0, 0, 0, 5, 64]))
        sizes = random_sizes(chance, stored)
        hashes = []
        report = hashes.extend if source is sources[0] else None
        copy = Copy("weight", stored.dtype, source, offset, sizes, report, (1,), [(target, 0)])
        cases.append((stored, target, hashes, copy))

    transfer = Transfer(DEVICE, 4)
    transfer.submit(copy for *_, copy in cases)
    transfer.finish()

    for stored, target, hashes, copy in cases:
        assert torch.equal(target.cpu(), stored.to(target.dtype))
        if copy.report:
            bounds = pairwise(accumulate(copy.piece_sizes, initial=copy.offset))
            pieces = [copy.read.data[start:stop] for start, stop in bounds]
            assert hashes == list(map(xxhash.xxh3_64_intdigest, pieces))


def test_neighbours_share_reads_that_fill_the_buffer():
    source, transfer = Source(), Transfer(DEVICE, 4)
    for _ in range(35):
        offset = source.append(torch.ones(50, dtype=torch.float16))
        transfer.submit(whole(torch.float16, torch.empty(50, device=DEVICE), source, offset))
    transfer.finish()
    assert sum(source.reads) == 3500 and len(source.reads) == 4


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE.type == "cpu", reason="on the CPU a fill is over when it returns")
def test_copies_wait_for_the_fill_that_deterministic_algorithms_queue():
    source = Source()
    source.append(torch.ones(4 * BATCH))
    torch.use_deterministic_algorithms(True)
    try:
        for _ in range(3):  # at first, allocating waits for the GPU and would hide the race
            transfer = Transfer(DEVICE, 4)
            torch.cuda._sleep(10**9)
            target = torch.empty(4 * BATCH, device=DEVICE)
            transfer.submit(whole(torch.float32, target, source))
            transfer.finish()
            assert target.eq(1).all()
    finally:
        torch.use_deterministic_algorithms(False)


def test_more_failed_reads_than_buffers_end_with_the_error():
    def fail(buffer, offset):
        raise ShardprepError("The part is truncated.")

    transfer = Transfer(DEVICE, 4)
    for _ in range(50):
        transfer.submit(whole(torch.float16, torch.empty(BATCH, device=DEVICE), fail))
    with pytest.raises(ShardprepError, match="truncated"):
        transfer.finish()
