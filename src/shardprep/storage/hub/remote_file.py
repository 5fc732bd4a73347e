"""A file on the Hub, read by HTTP ranges."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing

from huggingface_hub import constants
from huggingface_hub.utils import get_session, hf_raise_for_status, httpx

from shardprep.base.errors import ShardprepError
from shardprep.storage.files import Cursor
from shardprep.storage.hub.retries import PASSING, with_retries
from shardprep.storage.ranges import RangedFile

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
            self._link = None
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
        """The token goes to the Hub's host alone."""
        own = {
            k: v
            for k, v in self._headers.items()
            if url == self._url or k.lower() != "authorization"
        }
        return stack.enter_context(
            get_session().stream(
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
            reply = get_session().head(
                str(url), headers=self._headers, follow_redirects=False, timeout=timeout
            )
            if reply.status_code in PASSING:
                hf_raise_for_status(reply)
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
        """Each chunk that arrives renews the retries."""
        with self._file.explaining():
            return with_retries(self._next_chunk)

    def _next_chunk(self) -> bytes:
        try:
            if self._chunks is None:
                self._chunks = self._file.request(self.position, self.stop, self._stack)
            if (chunk := next(self._chunks, None)) is None:
                raise httpx.RemoteProtocolError("the body ended early")
        except Exception:
            self._hang_up()
            raise
        return chunk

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
