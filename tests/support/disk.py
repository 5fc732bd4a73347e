"""A disk that fills up, and damage that leaves a file's size and times alone."""

import errno
import os

import pytest

import shardprep


class Disk:
    """Counts the bytes written, and is full after `room` of them."""

    def __init__(self, monkeypatch):
        self.room, self.written, self._write = float("inf"), 0, os.pwrite
        monkeypatch.setattr(os, "pwrite", self._counted)

    def _counted(self, descriptor, data, offset):
        if self.written + len(data) > self.room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self.written += len(data)
        return self._write(descriptor, data, offset)

    def interrupt(self, command, *args, room=60e6, **options):
        self.room, self.written = room, 0
        with pytest.raises(shardprep.ShardprepError, match=r"No space.*same command again"):
            command(*args, **options)
        self.room, self.written = float("inf"), 0


def flip(path, at):
    """Flip one bit, and keep the file's times as `cp -p` would. A second call undoes it."""
    before = path.stat()
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, at % before.st_size)[0]
        file.seek(at % before.st_size)
        file.write(bytes([byte ^ 4]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
