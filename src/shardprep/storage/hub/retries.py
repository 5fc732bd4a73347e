"""The one loop that tries a request to the Hub again, and how long a request may take."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from huggingface_hub import constants, errors
from huggingface_hub.utils import get_session, httpx, parse_ratelimit_headers

from shardprep.base.messages import say

T = TypeVar("T")

PASSING = (408, 429, 500, 502, 503, 504)
_BROKEN = (httpx.NetworkError, httpx.TimeoutException, httpx.RemoteProtocolError)
_PAUSES = (0.25, 1, 2, 4, 8)  # seconds
_LONGEST_WAIT = 300  # seconds; the Hub's rate limits last that long


def may_pass(error: Exception) -> bool:
    if isinstance(error, errors.HfHubHTTPError):
        # The storage's links expire, and are signed anew each time.
        return error.response.status_code in PASSING or is_from_storage(error)
    return isinstance(error, (*_BROKEN, httpx.DecodingError))


def is_left_by_the_client(error: Exception) -> bool:
    """For its downloads and uploads, which retry all else by themselves."""
    if not isinstance(error, errors.HfHubHTTPError):
        return False
    if (status := error.response.status_code) in PASSING:
        return status >= 500 and error.response.request.method == "GET"
    return is_from_storage(error)


def with_retries(request: Callable[[], T], is_due: Callable[[Exception], bool] = may_pass) -> T:
    """Calls of this are never nested, and `is_due` leaves out what `request` retries by itself."""
    for usual in _PAUSES:
        session = get_session()  # which the client closes when any of its threads can't connect
        try:
            return request()
        except Exception as error:
            was_cut_off = isinstance(error, RuntimeError) and session.is_closed
            pause = _pause_asked_for(error, usual)
            if not (is_due(error) or was_cut_off) or pause > _LONGEST_WAIT:
                raise
        if pause > _PAUSES[-1]:
            say(f"The Hub asks for a pause of {pause} seconds.")
        time.sleep(pause)
    return request()


def _pause_asked_for(error: Exception, usual: float) -> float:
    if not isinstance(error, errors.HfHubHTTPError):
        return usual
    limit = parse_ratelimit_headers(headers := error.response.headers)
    if limit and limit.remaining == 0:
        return limit.reset_in_seconds + usual  # which was rounded down
    return int(asked) if (asked := headers.get("Retry-After", "")).isdecimal() else usual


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
