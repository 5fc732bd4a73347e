"""One bucket, through obstore. The client pages the listings, and retries what may pass."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import obstore
from obstore.exceptions import BaseError, GenericError, PreconditionError

from shardprep.base.errors import ShardprepError
from shardprep.base.workers import in_background, interruptibly
from shardprep.storage.addresses import StoreUrl
from shardprep.storage.cloud.failures import (
    explaining_store_errors,
    is_worth_repeating,
    unusable_settings,
)
from shardprep.storage.cloud.google import Google
from shardprep.storage.cloud.service import Azure, Service, Store
from shardprep.storage.destination import Write
from shardprep.storage.files import identity_of, sampled_ranges
from shardprep.storage.location import Unavailable
from shardprep.storage.ranges import RangedFile

if TYPE_CHECKING:
    from obstore import GetOptions, ListResult, ObjectMeta

T = TypeVar("T")

RETRIES, FIRST_PAUSE = 10, timedelta(seconds=0.5)  # pauses are random, and grow to at most 15 s
SILENCE = timedelta(seconds=30)  # in a read; an upload hears nothing until it has ended
_LONGEST_REQUEST = timedelta(seconds=120)
_LONGEST_RETRYING = timedelta(seconds=280)  # a request's signature is not renewed
_LONGEST_ABORT = 3  # seconds
_REPEATS = 4  # of a call that the client does not retry
_WORTH_A_CALL = 2**16  # bytes
_CHEAPER_WHOLE = 2**20  # bytes
_TINY, _PAGE = 2**10, 2**16  # bytes


class Version(NamedTuple):
    """Of one object."""

    size: int
    tag: str

    @classmethod
    def of(cls, meta: "ObjectMeta") -> "Version":
        return cls(meta["size"], (meta["e_tag"] or "").strip('"'))  # Azure's listings omit quotes


class Listing(NamedTuple):
    files: dict[str, Version]
    folders: list[str]


class Bucket:
    """Its methods take whole keys."""

    def __init__(self, url: StoreUrl) -> None:
        self._url = url
        if url.scheme == "s3":
            from shardprep.storage.cloud.amazon import Amazon  # botocore is slow to import

            self.service: Service = Amazon(url)
        else:
            self.service = Google(url) if url.scheme == "gs" else Azure(url)
        self._connect()

    def url_of(self, key: str) -> str:
        return str(self._url._replace(prefix=key))

    def listing(self, folder: str) -> Listing:
        """By bare name. The first request to a bucket must be this, which finds its region."""

        def request() -> "ListResult[Sequence[ObjectMeta]]":
            try:
                return obstore.list_with_delimiter(self._reader, folder or None)
            except GenericError:
                if not self.service.follow_bucket():
                    raise
            self._connect()
            return obstore.list_with_delimiter(self._reader, folder or None)

        found = self._call(request, folder)
        # An object that only marks the folder is listed under the folder's own name.
        metas = (meta for meta in found["objects"] if meta["path"] != folder)
        files = {meta["path"].rpartition("/")[2]: Version.of(meta) for meta in metas}
        return Listing(files, [path.rpartition("/")[2] for path in found["common_prefixes"]])

    def keys_under(self, folder: str) -> list[str]:
        def request() -> list[str]:
            pages = obstore.list(self._reader, folder or None, chunk_size=1000)
            return [meta["path"] for page in pages for meta in page if meta["path"] != folder]

        return self._call(request, folder)

    def version(self, key: str) -> Version | None:
        def request() -> Version | None:
            with suppress(FileNotFoundError):
                return Version.of(obstore.head(self._reader, key))
            return None

        return self._call(request, key)

    def read(self, key: str, version: Version, start: int, stop: int) -> memoryview:
        """Only ever from that version."""
        options: GetOptions = {"range": (start, stop)}
        if version.tag:
            options["if_match"] = f'"{version.tag}"'

        def request() -> memoryview | None:
            with suppress(PreconditionError, FileNotFoundError):
                reply = obstore.get(self._reader, key, options=options)
                if Version.of(reply.meta) == version:  # not every store heeds the condition
                    return memoryview(reply.bytes())
            return None

        if (data := self._call(request, key)) is None:
            raise ShardprepError(
                f"{self.url_of(key)} changed while it was being read. Wait until whatever writes "
                "it has finished, then run this again (a split or a merge with --force)."
            )
        if len(data) != stop - start:
            raise Unavailable(f"A part of {self.url_of(key)} arrived short. Run this again.")
        return data

    def put(self, key: str, data: bytes) -> None:
        self._call(lambda: obstore.put(self._writer, key, data), key, writing=True)

    @contextmanager
    def upload(self, key: str, chunk: int, at_once: int) -> Iterator[Write]:
        def send(data: bytes) -> None:
            self._call_once(lambda: writer.write(data), key, writing=True)

        def write(data: bytes | memoryview) -> None:
            if small and len(small) + len(data) >= _WORTH_A_CALL:
                send(bytes(small))
                small.clear()
            (small.extend if len(data) < _WORTH_A_CALL else send)(bytes(data))

        def finish() -> None:
            try:
                writer.close()
            except (BaseError, OSError) as error:
                # If only the reply was lost, the upload is gone and the object is there.
                in_doubt = is_worth_repeating(error) or isinstance(error, FileNotFoundError)
                if not (in_doubt and self._is_marked(key, mark)):
                    raise

        small, mark = bytearray(), {"upload": os.urandom(8).hex()}
        writer = obstore.open_writer(
            self._writer, key, attributes=mark, buffer_size=chunk, max_concurrency=at_once
        )
        try:
            yield write
            send(bytes(small))
        except BaseException as error:
            abort = partial(writer.__exit__, type(error), error, None)
            wait([in_background(abort)], _LONGEST_ABORT)  # or else the next run does it
            raise
        self._call_once(finish, key, writing=True)

    def copy(self, source: str, key: str, size: int) -> None:
        """Within the store."""
        if not self.service.copy_in_chunks(source, key, size):
            self._call(lambda: obstore.copy(self._writer, source, key), key, writing=True)

    def delete(self, keys: list[str]) -> None:
        self._call(lambda: obstore.delete(self._writer, keys), self._url.prefix, writing=True)

    def _is_marked(self, key: str, mark: dict[str, str]) -> bool:
        with suppress(FileNotFoundError):
            reply = obstore.get(self._reader, key, options={"head": True})
            return mark.items() <= reply.attributes.items()
        return False

    def _connect(self) -> None:
        self._reader, self._writer = self._store(read_timeout=SILENCE), self._store()

    def _store(self, **options: timedelta) -> Store:
        options["timeout"] = _LONGEST_REQUEST
        try:
            return self.service.kind(
                self._url.bucket,
                client_options=self.service.client_options | options,
                retry_config={
                    "max_retries": RETRIES,
                    "retry_timeout": _LONGEST_RETRYING,
                    "backoff": {"init_backoff": FIRST_PAUSE, "base": 3},
                },
                **self.service.settings,
            )
        except (BaseError, OSError, ValueError) as error:
            raise unusable_settings(str(self._url), str(error)) from None

    def _call(self, request: Callable[[], T], key: str, writing: bool = False) -> T:
        """The client retries neither a listing that breaks off nor a deletion of many keys."""

        def repeated() -> T:
            for _ in range(_REPEATS):
                try:
                    return request()
                except BaseError as error:
                    if not is_worth_repeating(error):
                        raise
            return request()

        return self._call_once(repeated, key, writing)

    def _call_once(self, request: Callable[[], T], key: str, writing: bool) -> T:
        if _first_process() != os.getpid():  # it would hang, and could crash its parent
            raise ShardprepError(
                f"{self.url_of(key)} can't be reached from a fork of a process that has used a "
                "bucket. Start the processes with spawn (for vLLM, set "
                "VLLM_WORKER_MULTIPROC_METHOD=spawn), or run the earlier step as a command."
            )
        with explaining_store_errors(self.url_of(key), writing):
            return interruptibly(request)


@cache
def _first_process() -> int:
    """The client's threads belong to this one."""
    return os.getpid()


class Object(RangedFile):
    """One version of it."""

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
