"""The objects under a prefix, for reading."""

from pathlib import Path

from shardprep.base.errors import ShardprepError
from shardprep.storage.addresses import StoreUrl, StrPath
from shardprep.storage.cloud.bucket import Bucket, Listing, Object, Version
from shardprep.storage.cloud.cache import cache_entry, copy_once
from shardprep.storage.files import File
from shardprep.storage.local.file import LocalCopy
from shardprep.storage.location import (
    Location,
    Origin,
    is_inside,
    may_hold_side_files,
    stands_for_its_folder,
)


class Prefix(Location):
    """Each folder is listed once, when first needed, and its files are read as they were then."""

    parallel_reads, opens_elsewhere = 8, False

    def __init__(self, bucket: Bucket, url: StoreUrl, cache: StrPath | None = None) -> None:
        self.url, self.label, self._bucket, self._cache = url, str(url), bucket, cache
        self.origin = Origin(url.prefix.rpartition("/")[2] or url.bucket)
        self._listings = {"": bucket.listing(url.prefix)}

    def names(self) -> list[str]:
        def below(folder: str, depth: int) -> list[str]:
            if depth > 2 or not may_hold_side_files(folder.rpartition("/")[2]):
                return []
            files, folders = self._listing(folder)
            deeper = (name for sub in folders for name in below(f"{folder}/{sub}", depth + 1))
            return [*(f"{folder}/{name}" for name in files), *deeper]

        files, folders = self._listing("")
        return sorted({*files, *folders, *(name for sub in folders for name in below(sub, 1))})

    def names_in(self, folder: str) -> list[str]:
        return sorted(self._listing(folder).files) if not folder or is_inside(folder) else []

    def has(self, name: str) -> bool:
        return is_inside(name) and self._version(name) is not None

    def size(self, name: str) -> int:
        return self.file(name).size

    def file(self, name: str) -> Object:
        if (version := self._version(name)) is None:
            raise ShardprepError(f"{self.label}/{name} is missing. Copy it there again.")
        return Object(self._bucket, self._key(name), version)

    def local_path(self, name: str) -> Path:
        return copy_once(self.file(name), self._copies(), name)

    def local_file(self, name: str) -> File:
        return LocalCopy(self.local_path(name), self.file(name).stamp)

    def fetch(self, names: list[str]) -> Path:
        for name in filter(self.has, names):
            self.local_path(name)
        return self._copies()

    def refetch(self, name: str) -> bool:
        if is_cached := self.has(name) and (self._copies() / name).is_file():
            copy_once(self.file(name), self._copies(), name, is_damaged=True)
        return is_cached

    def _contents(self, name: str) -> bytes:
        file = self.file(name)
        return file.read(0, file.size)

    def _copies(self) -> Path:
        """Another set of files gets another folder, so that none lingers from an earlier split."""
        return cache_entry(self._cache, "objects", ascii([self.label, self.names_in("")]))

    def _key(self, name: str) -> str:
        return "/".join(filter(None, (self.url.prefix, name)))

    def _version(self, name: str) -> Version | None:
        folder, _, bare = name.rpartition("/")
        return self._listing(folder).files.get(bare)

    def _listing(self, folder: str) -> Listing:
        if folder not in self._listings:
            self._listings[folder] = self._bucket.listing(self._key(folder))
        return self._listings[folder]


def open_prefix(url: StoreUrl, cache: StrPath | None) -> Prefix:
    """The URL may also be that of one file, as a path may."""
    prefix = Prefix(bucket := Bucket(url), url, cache)
    if any(prefix._listing("")):
        return prefix
    if not url.prefix or bucket.version(url.prefix) is None:
        raise ShardprepError(f"There is nothing under {url}. Check its spelling.")
    folder, _, name = url.prefix.rpartition("/")
    prefix = Prefix(bucket, url._replace(prefix=folder), cache)
    prefix.chosen_file = None if stands_for_its_folder(name) else name
    return prefix
