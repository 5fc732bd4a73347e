"""A part's bytes are the same whether they are mapped or read, and a short part is an error."""

import errno
import mmap
import os
import random

import numpy as np
import psutil
import pytest

from shardprep.base.errors import ShardprepError
from shardprep.loader.copying import MappedFile
from shardprep.storage.local import page_cache
from shardprep.storage.local.file import LocalFile

DATA = random.Random(0).randbytes(100_000)


@pytest.fixture
def part(tmp_path):
    (tmp_path / "part").write_bytes(DATA)
    return tmp_path / "part"


def read(reader, start, stop):
    return reader(np.zeros(stop - start, np.uint8), start).tobytes()


def refuse(*arguments, **options):
    raise OSError(errno.ENODEV, "No such device")


def is_mapped(path):
    return str(path) in [mapping.path for mapping in psutil.Process().memory_maps()]


@pytest.mark.parametrize("system", ["cached", "not cached", "will not map"])
def test_ranges_are_right(system, part, monkeypatch):
    monkeypatch.setattr(page_cache, "is_cached", lambda *_: system != "not cached")
    if system == "will not map":
        monkeypatch.setattr(mmap, "mmap", refuse)
    reader = MappedFile(LocalFile(part))
    for start, stop in [(0, len(DATA)), (5, 6), (4095, 70_001), (64, 64), (99_999, 100_000)]:
        assert read(reader, start, stop) == DATA[start:stop]
    assert is_mapped(part) == (system == "cached")


def test_a_part_once_found_cold_is_not_mapped_when_read_ahead_catches_up(part, monkeypatch):
    answers = iter([False, True])
    monkeypatch.setattr(page_cache, "is_cached", lambda *_: next(answers))
    reader = MappedFile(LocalFile(part))
    assert read(reader, 0, 10) + read(reader, 10, 20) == DATA[:20]
    assert not is_mapped(part)


@pytest.mark.parametrize("size", [0, 50_000, 89_999])
def test_a_part_cut_short_between_reads_is_reported(size, part):
    reader = MappedFile(LocalFile(part))
    assert read(reader, 0, 10) == DATA[:10]
    os.truncate(part, size)
    with pytest.raises(ShardprepError, match="truncated"):
        read(reader, 40_000, 90_000)


def test_the_file_is_let_go_with_the_reader(part, monkeypatch):
    monkeypatch.setattr(page_cache, "is_cached", lambda *_: True)
    reader = MappedFile(LocalFile(part))
    read(reader, 0, 10)
    assert is_mapped(part)
    del reader
    assert not is_mapped(part)
    assert str(part) not in [file.path for file in psutil.Process().open_files()]
