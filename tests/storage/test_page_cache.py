"""A split leaves the page cache as it found it."""

import ctypes
import errno
import mmap
import os
import shutil

import numpy as np
import pytest

import shardprep
from shardprep.storage.local import page_cache
from shardprep.storage.local.file import LocalFile
from support.models import rank_files, save_model


def cached_share(folder):
    pages = []
    for path in folder.rglob("*.safetensors"):
        mapped = np.memmap(path, mode="r")
        pages.append(np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8))
        arguments = mapped.ctypes.data, len(mapped), pages[-1].ctypes.data
        assert ctypes.CDLL(None).mincore(*map(ctypes.c_void_p, arguments)) == 0
    return (np.concatenate(pages) & 1).mean()


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Far larger than any read-ahead window."""
    return save_model(tmp_path_factory.mktemp("large"), "llama", vocab_size=200_000)


@pytest.fixture
def cold(large, tmp_path):
    source = shutil.copytree(large, tmp_path / "source")
    with (source / "model.safetensors").open("rb", buffering=0) as file:
        os.fsync(file.fileno())
        try:
            os.preadv(file.fileno(), [bytearray(1)], 0, os.RWF_NOWAIT)
        except OSError:
            pytest.skip("this file system can't tell what is cached")
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_share(source):
        pytest.skip("this file system keeps files in memory")
    return source


def test_neither_a_cold_source_nor_the_shards_stay_cached(cold, tmp_path):
    shards = shardprep.split(cold, 2, tmp_path / "shards")
    assert cached_share(cold) < 0.3
    assert cached_share(shards) < 0.3


def test_a_read_that_ends_before_the_answer_does_not_pass_for_a_warm_range(cold, monkeypatch):
    answers, ask = iter([True]), page_cache.is_cached
    monkeypatch.setattr(page_cache, "is_cached", lambda *place: next(answers, None) or ask(*place))
    (file := LocalFile(cold / "model.safetensors")).read_once()
    file.read(0, file.size)
    assert cached_share(cold) < 0.3


def test_a_warm_source_stays_warm(cold, tmp_path):
    (cold / "model.safetensors").read_bytes()
    shardprep.split(cold, 2, tmp_path / "shards")
    assert cached_share(cold) > 0.9


def test_a_system_that_refuses_advice(large, tmp_path, monkeypatch):
    expected, read = rank_files(shardprep.split(large, 2, tmp_path / "expected")), os.preadv

    def refuse(*arguments):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    monkeypatch.setattr(os, "posix_fadvise", refuse)
    monkeypatch.setattr(os, "preadv", lambda *a: refuse() if len(a) > 3 else read(*a))
    assert rank_files(shardprep.split(large, 2, tmp_path / "shards")) == expected
