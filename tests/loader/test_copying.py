"""The compiled copy writes exactly the target's bytes, and loading does not depend on it."""

import platform
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xxhash

from shardprep.loader import copying
from shardprep.loader.copying import BYPASSES_CACHE, copy_bytes


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("gcc"),
    reason="it is not built here",
)
def test_the_install_built_it():
    assert bool(copying.XXH3_ADDRESS) == BYPASSES_CACHE
    assert ("avx2" in Path("/proc/cpuinfo").read_text()) == BYPASSES_CACHE


def test_every_alignment_and_length_leaves_the_neighbours_alone():
    chance = random.Random(0)
    source = np.frombuffer(chance.randbytes(100_000), np.uint8)
    for at in range(64, 128):
        for size in [*range(200), chance.randrange(90_000)]:
            start = chance.randrange(64)
            target = np.full(size + 256, 7, np.uint8)
            expected = target.copy()
            expected[at : at + size] = source[start : start + size]
            copy_bytes(target[at : at + size], source[start : start + size])
            assert np.array_equal(target, expected), (at, start, size)


@pytest.mark.oldest
@pytest.mark.parametrize("in_c", [True, False])
def test_the_pieces_hashes_are_xxhashs(in_c, monkeypatch):
    if not in_c:
        monkeypatch.setattr(copying, "XXH3_ADDRESS", 0)
    pieces = [random.Random(size).randbytes(size) for size in (0, 1, 17, 240, 241, 0, 70_001)]
    source = np.frombuffer(b"".join(pieces), np.uint8)
    target = np.zeros_like(source)
    for origin in (source, target):
        hashes = copy_bytes(target, origin, list(map(len, pieces)))
        assert hashes.tolist() == list(map(xxhash.xxh3_64_intdigest, pieces))
        assert np.array_equal(target, source)


@pytest.mark.parametrize("size", [99, 101])
def test_unequal_sizes_are_refused(size):
    target = np.zeros(100, np.uint8)
    with pytest.raises(ValueError):
        copy_bytes(target, np.ones(size, np.uint8))
    assert not target.any()


WITHOUT_IT = """
import sys
sys.modules["shardprep.loader._streaming"] = None
import numpy as np
from shardprep.loader.copying import BYPASSES_CACHE, copy_bytes
target = np.zeros(3, np.uint8)
copy_bytes(target, np.frombuffer(b"abc", np.uint8))
print(BYPASSES_CACHE, target.tobytes().decode())
"""


def test_an_install_without_it_copies_with_numpy():
    assert subprocess.check_output([sys.executable, "-c", WITHOUT_IT], text=True) == "False abc\n"
