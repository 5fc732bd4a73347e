"""The objects under a prefix, for writing."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

from shardprep.base.errors import ShardprepError
from shardprep.base.messages import say
from shardprep.base.workers import Workers
from shardprep.storage.addresses import StoreUrl
from shardprep.storage.cloud.bucket import Bucket, Version, stamp_of
from shardprep.storage.cloud.cache import cache_entry
from shardprep.storage.cloud.prefix import Prefix
from shardprep.storage.destination import Destination, Write
from shardprep.storage.location import Location

# The tightest of the three services' limits on a multipart upload.
_SMALLEST_CHUNK, _MOST_CHUNKS = 5 * 2**20, 10_000
_CHUNKS_IN_FLIGHT = 16  # over all the files that are written side by side


class OutputPrefix(Prefix, Destination):
    """Others may write here too, so each file is asked about afresh."""

    def __init__(self, url: StoreUrl, bucket: Bucket | None = None) -> None:
        super().__init__(bucket or Bucket(url), url)
        self.address = self.label
        if url.prefix and not any(self._listing("")) and _has_data(self._version("")):
            raise ShardprepError(f"{url} is a file. Give --output a folder.")

    def held(self) -> AbstractContextManager[None]:
        """A lock here would outlive a killed writer. The claim keeps writers apart instead."""
        return nullcontext()

    def encloses(self, other: Location) -> bool:
        return isinstance(other, Prefix) and f"{other.label}/".startswith(f"{self.label}/")

    def subfolder(self, name: str) -> "OutputPrefix":
        return OutputPrefix(self.url._replace(prefix=self._key(name)), self._bucket)

    def every_name(self) -> list[str]:
        keys = self._bucket.keys_under(self.url.prefix)
        return sorted(key.removeprefix(self.url.prefix).lstrip("/") for key in keys)

    def stamps(self, names: Sequence[str]) -> list[str | None]:
        found: dict[str, Version | None] = {}
        Workers[str](min(len(names), 16)).run(lambda n: found.update({n: self._version(n)}), names)
        return [found[name] and stamp_of(f"{self.label}/{name}", found[name]) for name in names]

    def require_room(
        self, size: int, reclaimed: Iterable[str], replaced: Sequence[str] = ()
    ) -> None:
        pass

    def put(self, name: str, data: bytes) -> None:
        self._bucket.put(self._key(name), data)

    def upload(self, name: str, size: int, among: int = 1) -> AbstractContextManager[Write]:
        chunk = max(_SMALLEST_CHUNK, -(-size // _MOST_CHUNKS))
        return self._bucket.upload(self._key(name), chunk, max(1, _CHUNKS_IN_FLIGHT // among))

    def copy(self, source: str, name: str) -> None:
        size = self.size(source)
        self._bucket.copy(self._key(source), self._key(name), size)
        # A store that does not know the request takes it for the upload of an empty file.
        if self.size(name) != size:
            super().copy(source, name)

    def drop_uploads(self, names: Sequence[str], warn: bool = True) -> None:
        reason = self._bucket.service.abort_uploads([self._key(name) for name in names])
        if reason and warn:
            say(
                f"Warning: unfinished uploads may be left in {self.url} ({reason}). "
                "A lifecycle rule on the bucket can remove them."
            )

    def remove(self, names: Iterable[str]) -> None:
        """Only what is there: two of the services refuse to delete what is not."""
        if present := sorted({*names} & {*self.every_name()}):
            self._bucket.delete([self._key(name) for name in present])
        self._listings.clear()

    def remember(self, memo: bytes) -> None:
        with suppress(OSError, ShardprepError):  # no home to write in
            path = cache_entry(None, "memos", self.label)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(memo)

    def recall(self) -> bytes | None:
        with suppress(OSError, ShardprepError):
            return cache_entry(None, "memos", self.label).read_bytes()
        return None

    def _version(self, name: str) -> Version | None:
        return self._bucket.version(self._key(name))


def _has_data(version: Version | None) -> bool:
    """Azure's hierarchical accounts show a folder as an empty blob."""
    return version is not None and version.size > 0
