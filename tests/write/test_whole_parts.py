"""Parts that are written from start to end, by attempts that may overlap."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import pytest

import shardprep
from shardprep.storage.local.file import LocalFile
from shardprep.write import folder, in_order
from shardprep.write.whole_part import kept_receipt, write_whole_part
from support.models import folder_bytes


class Claimed(Exception):
    pass


def claim(source, output, **options):
    """The job and the destination of a split that has gone no further than its claim."""
    with mock.patch.object(folder, "_write_here", side_effect=Claimed) as write, suppress(Claimed):
        shardprep.split(source, 3, output, **options)
    return write.call_args.args[:2]


class Zombie:
    """An attempt that stops halfway, and goes on when it is told to."""

    def __init__(self, job, destination):
        stopped, self._go = threading.Event(), threading.Event()

        def advance(count):
            if count:
                stopped.set()
                assert self._go.wait(120)

        self._attempt = ThreadPoolExecutor().submit(write_whole_part, job, destination, 0, advance)
        assert stopped.wait(120)

    def wake(self):
        self._go.set()
        return self._attempt.exception()


def test_a_late_attempt_leaves_a_finished_part_alone(tiny, tiny_shards, tmp_path):
    job, destination = claim(tiny("llama"), tmp_path)
    zombie = Zombie(job, destination)
    write_whole_part(job, destination, 0, lambda count: None)
    receipt = kept_receipt(job, destination, 0)
    assert zombie.wake() is None and receipt and kept_receipt(job, destination, 0) == receipt
    shardprep.split(tiny("llama"), 3, tmp_path)
    assert folder_bytes(tmp_path) == folder_bytes(tiny_shards("llama", 3))


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("seed", [0, 1], ids=["the same job", "another job"])
def test_an_attempt_that_outlives_its_job(seed, compress, tiny, tmp_path):
    zombie = Zombie(*claim(tiny("llama"), tmp_path, compress=compress))
    shardprep.split(tiny("llama", seed=seed), 3, tmp_path, force=True, compress=compress)
    before = {path: LocalFile(path).stamp() for path in tmp_path.rglob("*") if path.is_file()}
    assert "Another shardprep has taken" in str(zombie.wake())
    assert {p: LocalFile(p).stamp() for p in tmp_path.rglob("*") if p.is_file()} == before
    assert not list(tmp_path.rglob("*.tmp"))


@pytest.mark.parametrize("ahead", [0, 3 * 10**6, 10**9])
def test_threads_stay_within_their_lead(ahead, larger, tmp_path, monkeypatch):
    monkeypatch.setattr(in_order, "MOST_AHEAD", ahead)
    held, write = [], in_order.InOrder._write

    def noting(sink, *piece):
        with sink._changed:
            held.append(sum(len(data) for early in sink._early.values() for _, data in early))
        write(sink, *piece)

    monkeypatch.setattr(in_order.InOrder, "_write", noting)
    write_whole_part(*claim(larger[0], tmp_path), 0, lambda count: None)
    assert max(held) <= ahead and bool(max(held)) == bool(ahead)
    assert folder_bytes(shardprep.split(larger[0], 3, tmp_path)) == folder_bytes(larger[1])


@pytest.mark.parametrize("compress", [False, True])
def test_a_failure_wakes_the_threads_that_wait(compress, disk, larger, tmp_path, monkeypatch):
    monkeypatch.setattr(in_order, "MOST_AHEAD", 0)
    job, destination = claim(larger[0], tmp_path, compress=compress)
    disk.room = 5e6
    with pytest.raises(OSError, match="No space"):
        write_whole_part(job, destination, 0, lambda count: None)
    assert list(folder_bytes(tmp_path)) == ["shardprep.journal"]
