"""A location that can be written: the interface for writing."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from tempfile import TemporaryFile

from shardprep.storage.location import Location, Unavailable

Write = Callable[[bytes | memoryview], object]  # the next bytes of a file, which it may not keep
WriteAt = Callable[[memoryview | bytes, int], None]  # data, and its offset in the file

_COPY_BYTES = 2**22


class UploadBroke(Unavailable):
    """It can't go on, but a new one may well work."""


class Destination(Location):
    address: Path | str  # as the public functions return it
    spill_folder: Path | None = None  # for temporary data that is too large for memory

    @abstractmethod
    def held(self) -> AbstractContextManager[None]:
        """Creates it, and keeps other writers out if it can."""

    @abstractmethod
    def encloses(self, other: Location) -> bool: ...

    @abstractmethod
    def subfolder(self, name: str) -> "Destination":
        """It need not exist."""

    @abstractmethod
    def every_name(self) -> list[str]:
        """At any depth, of files and whatever else takes up a name."""

    def stamps(self, names: Sequence[str]) -> list[str | None]:
        """None for a file that is missing."""
        return [self.file(name).stamp() if self.has(name) else None for name in names]

    @abstractmethod
    def require_room(
        self, size: int, reclaimed: Iterable[str], replaced: Sequence[str] = ()
    ) -> None:
        """`reclaimed` files go first. `replaced` ones go before `copy` puts the new ones there."""

    @abstractmethod
    def put(self, name: str, data: bytes) -> None:
        """Durably, and the file is either as it was or whole."""

    @abstractmethod
    def upload(self, name: str, size: int, among: int = 1) -> AbstractContextManager[Write]:
        """`put`, piece by piece. The file appears when the block ends, unless that raises.

        `among` files are written side by side. Any number of processes may upload one name.
        """

    @contextmanager
    def spool(self, name: str, among: int, confirm: Callable[[], None]) -> Iterator[WriteAt]:
        """`upload`, for a file of unknown size. `confirm` may raise, just before it appears."""
        lock = threading.Lock()
        with TemporaryFile() as file:

            def write_at(data: memoryview | bytes, offset: int) -> None:
                with lock:
                    file.seek(offset)
                    file.write(data)

            yield write_at
            with self.upload(name, file.seek(0, os.SEEK_END), among) as write:
                file.seek(0)
                while data := file.read(_COPY_BYTES):
                    write(data)
                confirm()

    def copy(self, source: str, name: str) -> None:
        """Durably. Here the bytes pass through this process; a store may know a shorter way."""
        file = self.file(source)
        file.read_once()
        file.read_ahead()
        with self.upload(name, file.size, among=8) as write, file.shared_cursor(0, file.size):
            for start in range(0, file.size, _COPY_BYTES):
                write(file.read(start, min(_COPY_BYTES, file.size - start)))

    @abstractmethod
    def drop_uploads(self, names: Sequence[str], warn: bool = True) -> None:
        """Whatever has been uploaded of these files and not finished. It may be unable to."""

    @abstractmethod
    def remove(self, names: Iterable[str]) -> None: ...

    @abstractmethod
    def remember(self, memo: bytes) -> None:
        """Keep a few bytes beside the files, and not among them. They may be lost."""

    @abstractmethod
    def recall(self) -> bytes | None: ...


class Draft(ABC):
    """A large file of known size, which several threads fill."""

    is_new: bool  # else an earlier attempt left it, with whatever it had flushed

    @abstractmethod
    def open(self) -> AbstractContextManager[WriteAt]: ...

    @abstractmethod
    def flush(self) -> None:
        """What has been written so far will survive a power cut."""


class Editable(Destination):
    """One whose files can be filled in any order, and so resumed at any block."""

    @abstractmethod
    def append(self, name: str, data: bytes) -> None:
        """Durably, but a crash may leave only the first bytes."""

    @abstractmethod
    def draft(self, name: str, size: int) -> Draft: ...
