"""One folder of a Hub repo, named org/name/subfolder."""

from pathlib import Path

from shardprep.base.errors import ShardprepError
from shardprep.base.file_names import LEGAL_FILE, MANIFEST
from shardprep.storage.files import File
from shardprep.storage.local.folder import Folder
from shardprep.storage.location import Location, Origin


class Subfolder(Location):
    """The licence files at the top of the repo cover a checkpoint in it, so they show here too."""

    whole: Location

    def __init__(self, whole: Location, path: str, markers: tuple[str, ...]) -> None:
        self.whole, self._prefix, self.label = whole, f"{path}/", f"{whole.label}/{path}"
        self.origin = Origin(self.label, whole.origin.commit)
        self.pinned, self.parallel_reads = whole.pinned, whole.parallel_reads
        if not any(map(self.has, markers)) and not self._own_names():
            advice = whole.missing_advice or "Its Hub page lists its files."
            raise ShardprepError(f"{whole.label} has no folder {path}. {advice}")

    @property
    def missing_advice(self) -> str | None:  # type: ignore[override]
        return self.whole.missing_advice

    def names(self) -> list[str]:
        return sorted({*self._own_names(), *filter(self._inherits, self.whole.names())})

    def has(self, name: str) -> bool:
        return isinstance(name, str) and self.whole.has(self._in_whole(name))

    def size(self, name: str) -> int:
        return self.whole.size(self._in_whole(name))

    def local_path(self, name: str) -> Path:
        return self.whole.local_path(self._in_whole(name))

    def file(self, name: str) -> File:
        return self.whole.file(self._in_whole(name))

    def whole_file(self, name: str) -> File:
        return self.local_file(name)

    def for_loading(self, names: list[str]) -> Location:
        return Folder(self.fetch(names).absolute(), copy_of=self)

    def local_file(self, name: str) -> File:
        return self.whole.local_file(self._in_whole(name))

    def fetch(self, names: list[str]) -> Path:
        return self.whole.fetch([self._prefix + name for name in names]) / self._prefix

    def refetch(self, name: str) -> bool:
        return self.whole.refetch(self._in_whole(name))

    def _own_names(self) -> list[str]:
        names = self.whole.names()
        return [name.removeprefix(self._prefix) for name in names if name.startswith(self._prefix)]

    def _in_whole(self, name: str) -> str:
        return name if self._inherits(name) else self._prefix + name

    def _inherits(self, name: str) -> bool:
        """Shards inherit nothing: their manifest lists all their files."""
        own = (self._prefix + MANIFEST, self._prefix + name)
        return LEGAL_FILE.fullmatch(name) is not None and not any(map(self.whole.has, own))
