"""How long to wait for the Hub, and what to try again."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from huggingface_hub import constants, errors
from huggingface_hub.utils import get_session, httpx

from shardprep.base.messages import say

T = TypeVar("T")

PASSING = (408, 429, 500, 502, 503, 504)
_BROKEN = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError, httpx.ReadTimeout)
_PAUSES = (1, 2, 4, 8)  # seconds
_ALREADY_RETRIED = 15  # seconds; the client's own retries, where it has any, take 23
_LONGEST_WAIT = 300  # seconds; the Hub's rate limits last that long


def patiently(request: Callable[[], T]) -> T:
    """Retries what may pass, unless the client has evidently done so itself."""
    for pause in _PAUSES:
        start = time.monotonic()
        try:
            return request()
        except errors.HfHubHTTPError as error:
            asked = error.response.headers.get("Retry-After", "")
            pause = int(asked) if asked.isdecimal() else pause
            if error.response.status_code in PASSING:
                if time.monotonic() - start > _ALREADY_RETRIED or pause > _LONGEST_WAIT:
                    raise
            elif not is_from_storage(error):  # whose links expire, and are signed anew each time
                raise
        # RuntimeError: one file's transfer failed, or another thread closed the shared session.
        except (*_BROKEN, httpx.DecodingError, RuntimeError):
            if time.monotonic() - start > _ALREADY_RETRIED:
                raise
        if pause > _PAUSES[-1]:
            say(f"The Hub asks for a pause of {pause} seconds.")
        time.sleep(min(pause, _LONGEST_WAIT))
    return request()


def is_from_storage(error: errors.HfHubHTTPError) -> bool:
    """Whether the answer came from a host to which the Hub had sent us, such as its CDN."""
    elsewhere = error.response.url.netloc != httpx.URL(constants.ENDPOINT).netloc
    return elsewhere and "X-Error-Code" not in error.response.headers


@contextmanager
def giving_up_on_silence() -> Iterator[None]:
    """The client's calls that write have no time-out, and no argument for one."""
    seconds = 9 * constants.HF_HUB_DOWNLOAD_TIMEOUT  # 90 by default; a commit may take 60

    def limit(request: Any) -> None:
        if request.extensions.get("timeout", {}).get("read") is None:
            request.extensions["timeout"] = httpx.Timeout(seconds).as_dict()

    hooks = get_session().event_hooks["request"]
    hooks.append(limit)
    try:
        yield
    finally:
        hooks.remove(limit)
