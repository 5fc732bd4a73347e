"""Retries what may pass, and turns the rest of the Hub client's errors into advice."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from huggingface_hub import errors
from huggingface_hub.utils import httpx

from shardprep.errors import ShardprepError

T = TypeVar("T")

_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
_PASSING = (408, 429, 500, 502, 503, 504)
UNREACHABLE = (errors.OfflineModeIsEnabled, httpx.ConnectError, httpx.ConnectTimeout)


def patiently(request: Callable[[], T]) -> T:
    """For the client's API calls, which don't retry by themselves."""
    for attempt in range(4):
        try:
            return request()
        except errors.HfHubHTTPError as error:
            if error.response.status_code not in _PASSING:
                raise
            wait = error.response.headers.get("Retry-After", "")
            time.sleep(int(wait) if wait.isdecimal() else 2**attempt)
        except (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError, httpx.ReadTimeout):
            time.sleep(2**attempt)
    return request()


@contextmanager
def explaining_hub_errors(repo: str, revision: str | None, writing: bool = False) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError:
        raise ShardprepError(f"{repo} is not a valid Hub id. Write it like org/name.") from None
    except errors.GatedRepoError:
        raise ShardprepError(
            f"{repo} is gated. Accept its terms on its Hub page, then {_LOG_IN}."
        ) from None
    except errors.RevisionNotFoundError:
        raise ShardprepError(
            f"{repo} has no revision {revision}. Its Hub page lists its branches and tags."
        ) from None
    except (errors.LocalEntryNotFoundError, *UNREACHABLE):
        uncached = "" if writing else f", and the cache lacks files of {repo}"
        raise ShardprepError(
            f"The Hub can't be reached{uncached}. "
            "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE."
        ) from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if writing and status in (401, 403, 404):
            cause = f"You can't write to {repo}. Check its name, and {_LOG_IN} with a write token."
        elif status in (401, 403, 404):
            cause = (
                f"{repo} is neither a folder here nor a model that the Hub will show you (HTTP "
                f"{status}). Check the spelling; if it is private, {_LOG_IN}."
            )
        else:
            detail = f": {error.server_message:.300}" if error.server_message else ""
            cause = f"The Hub answered HTTP {status} for {repo}{detail}. Run this again later."
        raise ShardprepError(cause) from None
    except httpx.HTTPError as error:
        # Not the error's own text, which may quote a header.
        raise ShardprepError(
            f"The connection to the Hub failed ({type(error).__name__}) for {repo}. Check the "
            "network and run the same command again: it keeps what is done."
        ) from None
