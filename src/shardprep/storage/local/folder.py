"""A folder on this machine, for reading."""

import os
import re
from pathlib import Path

from shardprep.storage.files import File
from shardprep.storage.local.file import LocalFile
from shardprep.storage.location import (
    Location,
    Origin,
    is_inside,
    may_hold_side_files,
    stands_for_its_folder,
)

_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})$")


class Folder(Location):
    def __init__(self, path: Path, copy_of: Location | None = None, label: str = "") -> None:
        self._copy_of = copy_of
        if path.is_file():
            self.chosen_file = None if stands_for_its_folder(path.name) else path.name
            path = path.parent
        self.path, self.label = path, label or str(path)
        self.origin = Origin(Path(os.path.abspath(path)).name)
        if cached := _SNAPSHOT.search(path.resolve().as_posix()):
            self.origin = Origin(cached[1].replace("--", "/"), cached[2])

    def names(self) -> list[str]:
        names = os.listdir(self.path)
        # A folder that can't be read, such as lost+found, is passed over.
        for where, folders, files in os.walk(self.path, followlinks=True):
            parts = Path(where).relative_to(self.path).parts
            folders[:] = [f for f in folders if len(parts) < 2 and may_hold_side_files(f)]
            names += ["/".join((*parts, file)) for file in files if parts]
        return sorted(names)

    def names_in(self, folder: str) -> list[str]:
        if (folder and not is_inside(folder)) or not (self.path / folder).is_dir():
            return []
        return sorted(path.name for path in (self.path / folder).iterdir() if path.is_file())

    def has(self, name: str) -> bool:
        return is_inside(name) and (self.path / name).is_file()

    def local_path(self, name: str) -> Path:
        return self.path / name

    def file(self, name: str) -> File:
        return LocalFile(self.local_path(name))

    def for_loading(self, names: list[str]) -> Location:
        path = self.path.absolute() / (
            self.chosen_file or ""
        )  # the script may change its directory
        return Folder(path, self._copy_of)

    def fetch(self, names: list[str]) -> Path:
        return self.path

    def refetch(self, name: str) -> bool:
        return self._copy_of is not None and self._copy_of.refetch(name)
