"""A file on the Hub, read by HTTP ranges."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial

from huggingface_hub import constants
from huggingface_hub.utils import hf_raise_for_status, http_backoff, http_stream_backoff, httpx

from shardprep.base.errors import ShardprepError
from shardprep.storage.files import Cursor
from shardprep.storage.hub.patience import patiently
from shardprep.storage.location import Unavailable
from shardprep.storage.ranges import RangedFile

_ATTEMPTS_WITHOUT_PROGRESS = 6
_WORTH_DRAINING = 1024  # a body read to its end leaves the connection reusable


class RangeIgnored(ShardprepError):
    pass


class RemoteFile(RangedFile):
    """The Hub limits its own requests, and not its CDN's. So it is asked once, for a link."""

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
        self._link: str | None = None  # the URL itself, if the server sends us nowhere else
        self._asking, self._ahead = threading.Lock(), False

    def read_ahead(self) -> None:
        self._ahead = True

    def fetch(self, start: int, stop: int) -> memoryview:
        data = memoryview(bytearray(stop - start))
        with closing(_Body(self, start, stop)) as body:
            body.read_at(start, data)
        return data

    def _stream(self, start: int, stop: int) -> Cursor:
        if self._ahead and self._link != self._url:
            return super()._stream(start, stop)
        return _Body(self, start, stop)

    def request(self, start: int, stop: int, stack: ExitStack) -> Iterator[bytes]:
        with self._asking:
            link = self._link = self._link or self._ask_for_link()
        wanted = f"{start}-{stop - 1}"
        response = self._get(link, wanted, stack)
        if response.is_error and link != self._url:  # links expire
            self._link, response = None, self._get(self._url, wanted, stack)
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

    def _get(self, url: str, wanted: str, stack: ExitStack) -> httpx.Response:
        """The client retries until a body begins. The token goes to the Hub's host alone."""
        stack.close()  # an earlier attempt's reply
        own = {
            k: v
            for k, v in self._headers.items()
            if url == self._url or k.lower() != "authorization"
        }
        return stack.enter_context(
            http_stream_backoff(
                "GET",
                url,
                headers=own | {"Range": f"bytes={wanted}", "Accept-Encoding": "identity"},
                follow_redirects=True,
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            )
        )

    def _ask_for_link(self) -> str:
        """With no range, so that the link is signed for the whole file."""
        url, timeout = httpx.URL(self._url), constants.HF_HUB_DOWNLOAD_TIMEOUT
        for _ in range(3):  # a repo that was renamed first redirects within the Hub
            reply = http_backoff(
                "HEAD", str(url), headers=self._headers, follow_redirects=False, timeout=timeout
            )
            if not reply.has_redirect_location:
                break
            if (url := url.join(reply.headers["Location"])).netloc != reply.url.netloc:
                return str(url)
        return self._url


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
