"""A folder on this machine, for writes that survive a power cut."""

import fcntl
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from shardprep.base.errors import ShardprepError
from shardprep.base.messages import say
from shardprep.base.sizes import format_size
from shardprep.storage.destination import Draft, Editable, Write, WriteAt
from shardprep.storage.local import page_cache
from shardprep.storage.local.folder import Folder
from shardprep.storage.location import Location

_TEMPORARY = ".tmp"
_UPLOAD = re.compile(r"(.+)\.[0-9a-f]{16}\.tmp")
_MEMO = "user.shardprep.checked"
_WORTH_A_REQUEST, _RELEASE_EVERY = 2**20, 2**24  # bytes


class OutputFolder(Folder, Editable):
    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise ShardprepError(f"{path} is a file. Give --output a folder.")
        super().__init__(path)
        self.address = path
        self.spill_folder = path  # the system's temporary folder may be held in memory

    @contextmanager
    def held(self) -> Iterator[None]:
        created = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            self._lock(descriptor)
            try:
                yield
            except ShardprepError:
                if created:
                    with suppress(OSError):  # unless work has begun
                        self.path.rmdir()
                raise
        finally:
            os.close(descriptor)

    def _lock(self, descriptor: int) -> None:
        """The kernel drops the lock when the process ends, however it ends."""
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ShardprepError(
                f"Another shardprep is writing to {self.path}. Wait for it, or choose another "
                "--output."
            ) from None
        except OSError:
            say(f"The file system of {self.path} has no locks: run one command into it at a time.")

    def encloses(self, other: Location) -> bool:
        return isinstance(other, Folder) and self._holds(other.path)

    def _holds(self, path: Path) -> bool:
        return path.resolve().is_relative_to(self.path.resolve())

    def subfolder(self, name: str) -> "OutputFolder":
        if (path := self.path / name).is_symlink() or path.is_file():
            raise ShardprepError(f"shardprep needs the name {path} for a folder. Rename it.")
        return OutputFolder(path)

    def every_name(self) -> list[str]:
        return sorted(path.relative_to(self.path).as_posix() for path in self.path.rglob("*"))

    def require_room(
        self, size: int, reclaimed: Iterable[str], replaced: Sequence[str] = ()
    ) -> None:
        needed, free = size - self._used(reclaimed), shutil.disk_usage(self.path).free
        copies = max(0, size - self._used(replaced)) if replaced else 0
        if needed <= free < needed + copies and not self._has_links():
            needed += copies
        if needed > free:
            cure = "Free some space or choose another --output."
            if replaced:
                cure = (
                    "The old shards stay until the new files are whole. Free some space, choose "
                    "another --output, or give the old shards up by deleting their weight files."
                )
            raise ShardprepError(
                f"{self.path} needs {format_size(needed)} more, and its disk has "
                f"{format_size(free)} free. {cure}"
            )

    def _used(self, names: Iterable[str]) -> int:
        paths = {self.path / name for name in names}
        return sum(512 * path.lstat().st_blocks for path in paths if path.exists())

    def _has_links(self) -> bool:
        with TemporaryDirectory(_TEMPORARY, "shardprep.", self.path) as folder:
            Path(folder, "file").touch()
            return _link(Path(folder, "file"), Path(folder, "link"))

    def put(self, name: str, data: bytes) -> None:
        temporary, path = self.path / (name + _TEMPORARY), self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.unlink(missing_ok=True)
        temporary.write_bytes(data)
        _sync(temporary)
        temporary.replace(path)
        _sync(path.parent)

    @contextmanager
    def upload(self, name: str, size: int, among: int = 1) -> Iterator[Write]:
        written = 0

        def write(data: bytes | memoryview) -> None:
            nonlocal written
            write_at(data, written)
            written += len(data)

        with self._replacing(name) as temporary, _LocalDraft(temporary, size).open() as write_at:
            yield write

    @contextmanager
    def spool(self, name: str, among: int, confirm: Callable[[], None]) -> Iterator[WriteAt]:
        def write_behind(data: memoryview | bytes, offset: int) -> None:
            write_at(data, offset)
            if (offset + len(data)) % _RELEASE_EVERY < len(data):
                page_cache.release(file.fileno())

        with self._replacing(name) as temporary, _LocalDraft(temporary, 0).open() as write_at:
            with temporary.open("rb") as file:
                yield write_behind
            confirm()

    @contextmanager
    def _replacing(self, name: str) -> Iterator[Path]:
        temporary = self.path / f"{name}.{os.urandom(8).hex()}{_TEMPORARY}"
        try:
            yield temporary
            _sync(temporary, release=True)
            temporary.replace(self.path / name)
            _sync(temporary.parent)
        finally:
            temporary.unlink(missing_ok=True)

    def copy(self, source: str, name: str) -> None:
        (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        if not _link(self.path / source, path):
            super().copy(source, name)
        for folder in Path(name).parents:
            _sync(self.path / folder)

    def drop_uploads(self, names: Sequence[str], warn: bool = True) -> None:
        paths = {self.path / name for name in names}
        for folder in filter(self._holds, {path.parent for path in paths}):
            for path in folder.glob(f"*{_TEMPORARY}"):
                if (found := _UPLOAD.fullmatch(path.name)) and folder / found[1] in paths:
                    path.unlink(missing_ok=True)

    def append(self, name: str, data: bytes) -> None:
        with (self.path / name).open("ab") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def draft(self, name: str, size: int) -> Draft:
        return _LocalDraft(self.path / name, size)

    def remove(self, names: Iterable[str]) -> None:
        folders = {self.path}
        for name in (name + ending for name in names for ending in (_TEMPORARY, "")):
            # Through a linked subfolder, a name could reach a file somewhere else.
            if os.path.lexists(path := self.path / name) and self._holds(path.parent):
                folders.update(self.path / folder for folder in Path(name).parents)
                if path.is_dir() and not path.is_symlink():
                    folders.add(path)
                else:
                    path.unlink()
        for folder in sorted(folders - {self.path}, reverse=True):  # the deepest first
            try:
                folder.rmdir()
            except OSError:  # it holds other files
                _sync(folder)
        _sync(self.path)

    def remember(self, memo: bytes) -> None:
        with suppress(OSError, AttributeError):  # read-only, or no extended attributes
            os.setxattr(self.path, _MEMO, memo)

    def recall(self) -> bytes | None:
        with suppress(OSError, AttributeError):
            return os.getxattr(self.path, _MEMO)
        return None


class _LocalDraft(Draft):
    def __init__(self, path: Path, size: int) -> None:
        self._path, self.is_new = path, not (path.is_file() and path.stat().st_size == size)
        if self.is_new:
            path.parent.mkdir(exist_ok=True)
            with path.open("wb") as file:
                file.truncate(size)
            _sync(path.parent)

    @contextmanager
    def open(self) -> Iterator[WriteAt]:
        def write_at(data: memoryview | bytes, offset: int) -> None:
            view, at = memoryview(data), offset
            while view:
                count = os.pwrite(descriptor, view, at)
                view, at = view[count:], at + count
            if len(data) >= _WORTH_A_REQUEST:  # starts the disk on it
                page_cache.release(descriptor, offset, len(data))

        descriptor = os.open(self._path, os.O_WRONLY)
        try:
            yield write_at
        finally:
            os.close(descriptor)

    def flush(self) -> None:
        _sync(self._path, release=True)


def _link(source: Path, path: Path) -> bool:
    """Each file system that has no hard links says so with another error."""
    try:
        os.link(source, path)
    except OSError:
        return False
    return True


def _sync(path: Path, release: bool = False) -> None:
    """Flush a file or a folder's listing, whichever descriptor wrote to it."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if release:
            page_cache.release(descriptor)
    finally:
        os.close(descriptor)
