"""A location that can be written: the interface for writing."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from shardprep.storage.location import Location

WriteAt = Callable[[memoryview | bytes, int], None]  # data, and its offset in the file


class Draft(ABC):
    """A large file of known size, which several threads fill."""

    is_new: bool  # else an earlier attempt left it, with whatever it had flushed

    @abstractmethod
    def open(self) -> AbstractContextManager[WriteAt]: ...

    @abstractmethod
    def flush(self) -> None:
        """What has been written so far will survive a power cut."""


class Destination(Location):
    spill_folder: Path | None = None  # for temporary data that is too large for memory

    @abstractmethod
    def held(self) -> AbstractContextManager[None]:
        """Creates it, and keeps other writers out."""

    @abstractmethod
    def encloses(self, other: Location) -> bool: ...

    @abstractmethod
    def every_name(self) -> list[str]:
        """At any depth, of files and whatever else takes up a name."""

    @abstractmethod
    def require_room(self, size: int, reclaimed: Iterable[str]) -> None: ...

    @abstractmethod
    def put(self, name: str, data: bytes) -> None:
        """Durably, and the file is either as it was or whole."""

    @abstractmethod
    def append(self, name: str, data: bytes) -> None:
        """Durably, but a crash may leave only the first bytes."""

    @abstractmethod
    def draft(self, name: str, size: int) -> Draft: ...

    @abstractmethod
    def remove(self, names: Iterable[str]) -> None: ...

    @abstractmethod
    def remember(self, memo: bytes) -> None:
        """Keep a few bytes beside the files, and not among them. They may be lost."""

    @abstractmethod
    def recall(self) -> bytes | None: ...
