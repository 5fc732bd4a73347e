"""A file as Python's own readers expect one."""

import io
from contextlib import ExitStack
from typing import Any

from shardprep.storage.files import Cursor, File


class FileStream(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self._file, self._position, self._stack = file, 0, ExitStack()
        self._cursor: Cursor | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        if position != self._position:
            self._position = position
            self._let_go()
        return position

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer)[: max(0, self._file.size - self._position)]
        if wanted:
            if self._cursor is None:
                cursor = self._file.cursor(self._position, self._file.size)
                self._cursor = self._stack.enter_context(cursor)
            self._cursor.read_at(self._position, wanted)
            self._position += len(wanted)
        if self._position >= self._file.size:
            self._let_go()
        return len(wanted)

    def _let_go(self) -> None:
        self._cursor = None
        self._stack.close()


def as_stream(file: File) -> io.BufferedReader:
    """It holds nothing open after a seek or at the end, so it need not be closed."""
    return io.BufferedReader(FileStream(file))
