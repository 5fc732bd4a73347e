"""One version of an object."""

from functools import lru_cache

from shardprep.storage.cloud.bucket import Bucket, Version
from shardprep.storage.files import identity_of, sampled_ranges
from shardprep.storage.ranges import RangedFile

_CHEAPER_WHOLE = 2**20  # bytes
_TINY, _PAGE = 2**10, 2**16  # bytes


class Object(RangedFile):
    def __init__(self, bucket: Bucket, key: str, version: Version) -> None:
        super().__init__(bucket.url_of(key), version.size)
        self._bucket, self._key, self.version = bucket, key, version

    def fetch(self, start: int, stop: int) -> memoryview:
        """A tiny range comes from a page that is kept, since its neighbours are often next."""
        first = start - start % _PAGE
        if stop - start <= _TINY and stop <= first + _PAGE:
            return self._page(first)[start - first : stop - first]
        return self._bucket.read(self._key, self.version, start, stop)

    @lru_cache(maxsize=128)  # noqa: B019 (it keeps few files alive, and they hold nothing open)
    def _page(self, start: int) -> memoryview:
        return self._bucket.read(self._key, self.version, start, min(self.size, start + _PAGE))

    def identity(self) -> str:
        """That of a local copy, so that a split gives the same manifest from either."""
        ranges = sampled_ranges(self.size)
        if self.size <= _CHEAPER_WHOLE:
            whole = self.read(0, self.size)
            return identity_of(self.size, (whole[start:stop] for start, stop in ranges))
        replies = [self.fetch_soon(start, stop) for start, stop in ranges]
        return identity_of(self.size, (reply.result() for reply in replies))

    def stamp(self) -> str:
        return stamp_of(self.name, self._bucket.version(self._key))


def stamp_of(url: str, version: Version | None) -> str:
    return ascii([url, *(version or ())])
