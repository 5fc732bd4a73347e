"""A file on the Hub, read by HTTP ranges."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from functools import lru_cache, partial

from huggingface_hub import constants
from huggingface_hub.utils import hf_raise_for_status, http_stream_backoff, httpx

from shardprep.base.errors import ShardprepError
from shardprep.storage.files import Cursor, File
from shardprep.storage.hub.patience import patiently
from shardprep.storage.location import Unavailable

_ATTEMPTS_WITHOUT_PROGRESS = 6
_WORTH_DRAINING = 1024  # a body read to its end leaves the connection reusable


class RangeIgnored(ShardprepError):
    pass


class RemoteFile(File):
    def __init__(
        self,
        name: str,
        size: int,
        url: str,
        headers: dict[str, str],
        explaining: Callable[[], AbstractContextManager[None]],
    ) -> None:
        super().__init__(name, size)
        self._url, self._headers, self.explaining = url, headers, explaining
        self._gathered: list[tuple[int, int]] = []

    def gather(self, start: int, stop: int) -> None:
        self._gathered.append((start, stop))

    def _open(self, start: int, stop: int) -> Cursor:
        for first, last in self._gathered:
            if first <= start and stop <= last:
                return _InMemory(_fetch_whole(self, first, last), first)
        return _Body(self, start, stop)

    def request(self, start: int, stop: int, stack: ExitStack) -> Iterator[bytes]:
        """The client retries until a body begins, and drops the token on leaving the Hub's host."""
        stack.close()  # an earlier attempt's reply
        wanted = f"{start}-{stop - 1}"
        headers = self._headers | {"Range": f"bytes={wanted}", "Accept-Encoding": "identity"}
        response = stack.enter_context(
            http_stream_backoff(
                "GET",
                self._url,
                headers=headers,
                follow_redirects=True,
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            )
        )
        hf_raise_for_status(response)
        sent = response.headers.get("Content-Range") if response.status_code == 206 else None
        if sent == f"bytes {wanted}/{self.size}":
            return iter(response.iter_bytes())
        if "html" in response.headers.get("Content-Type", ""):
            raise httpx.DecodingError("a page instead of the file")
        raise RangeIgnored(
            f"The server ignores ranges of {self.name}. Fetch the weights whole first, with "
            "`split --download` or `hf download`."
        )


class _Body(Cursor):
    """One response, opened at the first read and again from wherever it breaks off."""

    def __init__(self, file: RemoteFile, start: int, stop: int) -> None:
        super().__init__(start, stop)
        self._file, self._stack = file, ExitStack()
        self._chunks: Iterator[bytes] | None = None
        self._left = memoryview(b"")

    def read_at(self, offset: int, buffer: memoryview) -> None:
        if self._chunks is None or offset < self.position:
            self._hang_up()
            self.position = offset
        while self.position < offset:
            self._take(offset - self.position)
        while buffer:
            data = self._take(len(buffer))
            buffer[: len(data)] = data
            buffer = buffer[len(data) :]

    def _take(self, most: int) -> memoryview:
        if not self._left:
            self._left = memoryview(self._receive())
        data, self._left = self._left[:most], self._left[most:]
        self.position += len(data)
        return data

    def _receive(self) -> bytes:
        for attempt in range(_ATTEMPTS_WITHOUT_PROGRESS):
            try:
                if self._chunks is None:
                    request = partial(self._file.request, self.position, self.stop, self._stack)
                    with self._file.explaining():
                        self._chunks = patiently(request)
                return next(self._chunks)
            # RuntimeError: the Hub client closes its shared session when any thread can't connect.
            except (httpx.RequestError, StopIteration, RuntimeError):
                self._hang_up()
                time.sleep(0.25 * (2**attempt - 1))
        raise Unavailable(
            f"The connection keeps breaking while {self._file.name} is read. Check the network "
            "and any proxy, and run the same command again: it keeps what is done."
        )

    def _hang_up(self) -> None:
        self._chunks, self._left = None, memoryview(b"")
        self._stack.close()

    def close(self) -> None:
        try:
            if self._chunks and self.stop - self.position <= _WORTH_DRAINING:
                for _ in self._chunks:
                    pass
        except httpx.RequestError:
            pass
        finally:
            self._hang_up()


class _InMemory(Cursor):
    def __init__(self, data: bytearray, start: int) -> None:
        super().__init__(start, start + len(data))
        self._data, self._start = memoryview(data), start

    def read_at(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self._data[offset - self._start :][: len(buffer)]

    def close(self) -> None:
        pass


@lru_cache(maxsize=8)
def _fetch_whole(file: RemoteFile, start: int, stop: int) -> bytearray:
    data = bytearray(stop - start)
    with closing(_Body(file, start, stop)) as body:
        body.read_at(start, memoryview(data))
    return data
