"""A model's files by name, in any store: the interface for reading."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from shardprep.base.errors import ShardprepError
from shardprep.storage.files import LFS_POINTER, File, check_limit, lfs_pointer


class Unavailable(ShardprepError):
    """The server failed or refused. That says nothing about the files, and may hit each in turn."""


@dataclass(frozen=True)
class Origin:
    name: str  # a Hub id, or a folder's last component: never a local path
    commit: str | None = None  # set for Hub models only

    @property
    def short_name(self) -> str:
        """For a new folder: `name` for org/name, and `name-sub` for org/name/sub."""
        return "-".join(self.name.split("/")[1:]) or self.name


def is_inside(name: object) -> bool:
    """Whether a name from an index or manifest stays within its folder."""
    return (
        isinstance(name, str)
        and name.isprintable()
        and not re.search(r"[\\:]", name)
        and all(0 < len(p.encode()) < 256 and p not in (".", "..") for p in name.split("/"))
        and len(name) < 1024
    )


def may_hold_side_files(folder: str) -> bool:
    return not folder.startswith((".", "rank-", "checkpoint-"))


def stands_for_its_folder(name: str) -> bool:
    """When given as the model: any JSON file does, and so does one file of an indexed set."""
    return re.search(r"\.json$|-\d+-of-\d+\.\w+$", name) is not None


class Location(ABC):
    label: str  # for messages
    origin: Origin
    pinned: str | None = None  # the commit that it is read at, if its address could move on
    parallel_reads = 1  # how many files are worth opening at once
    chosen_file: str | None = None  # when the user pointed at one weights file
    missing_advice: str | None = None  # why a file that should be there may not be
    whole: "Location | None" = None  # the Hub repo of which this is a subfolder
    opens_elsewhere = True  # whether transformers and other programs can open it by its label

    @abstractmethod
    def names(self) -> list[str]:
        """Sorted; at least the top level, and the side files up to two folders deep."""

    def names_in(self, folder: str) -> list[str]:
        """The sorted bare names of the files directly in a folder at any depth; "" is the top."""
        paths = ((name, *name.rpartition("/")[::2]) for name in self.names())
        return [bare for name, where, bare in paths if where == folder and self.has(name)]

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def local_path(self, name: str) -> Path: ...

    @abstractmethod
    def fetch(self, names: list[str]) -> Path:
        """A local folder that holds those of the files that exist."""

    def refetch(self, name: str) -> bool:
        """After a failed checksum: replaces the cached copy, at the same path, with a fresh one.

        False if there is no such copy, and so no use in checking again.
        """
        return False

    def size(self, name: str) -> int:
        return self.local_path(name).stat().st_size

    @abstractmethod
    def file(self, name: str) -> File: ...

    def whole_file(self, name: str) -> File:
        """For one reading from end to end."""
        return self.file(name)

    def for_loading(self, names: list[str]) -> "Location":
        """Where a rank does best to read these weights from. It can refetch whatever this can."""
        return self

    def local_file(self, name: str) -> File:
        """For many small reads. Its stamp is the same on every machine that has fetched it."""
        return self.file(name)

    def read(self, name: str, limit: int) -> bytes:
        check_limit(f"{self.label}/{name}", "size", self.size(name), limit)
        data = self._contents(name)
        if data.startswith(LFS_POINTER):
            raise lfs_pointer(f"{self.label}/{name}")
        return data

    def _contents(self, name: str) -> bytes:
        return self.local_path(name).read_bytes()
