"""Turns the Hub client's errors into one message, with the server's own reason and a cure."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, httpx

from shardprep.storage.hub.retries import PASSING, is_from_storage
from shardprep.storage.location import Unavailable

_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
_AGAIN = "run the same command again: it keeps what is done"
_CORRECT = f"Put that right, then {_AGAIN}."
_UNREACHABLE = (errors.OfflineModeIsEnabled, httpx.ConnectError, httpx.ConnectTimeout)
# The client takes a reply's shape on trust, so a proxy's page can end in any of these.
_GARBLED = (httpx.DecodingError, errors.FileMetadataError)
_MISSHAPEN = (ValueError, TypeError, LookupError, AttributeError)
_XET_TOKEN_ROUTE = re.compile(r"/api/models/\S+/xet-(read|write)-token/\S+")


@contextmanager
def explaining_hub_errors(
    repo: str, revision: str | None, token: str | bool | None = None, writing: bool = False
) -> Iterator[None]:
    """For calls of the client alone: around other code, it would blame the Hub for a bug."""
    try:
        yield
    except (httpx.HTTPError, httpx.InvalidURL, OSError, RuntimeError, *_MISSHAPEN) as error:
        cause = _underlying(error, token)
        if isinstance(cause, OSError) and cause.errno:
            raise cause from None  # this machine's disk
        raise Unavailable(_message(cause, repo, revision, writing)) from None


def reason_of(error: errors.HfHubHTTPError) -> str:
    said = _one_line(error.server_message or "")
    return f"HTTP {error.response.status_code}" + (f": {said}" if said else "")


def _underlying(error: BaseException, token: str | bool | None) -> BaseException:
    """The failure that the client wrapped, or that Xet reported without its reason."""
    wraps = isinstance(error, errors.LocalEntryNotFoundError | RuntimeError)
    is_from_the_network = isinstance(error.__cause__, errors.OfflineModeIsEnabled | httpx.HTTPError)
    wraps |= type(error) is ValueError and is_from_the_network  # a forced download's
    if error.__cause__ and (wraps or isinstance(error.__cause__, errors.HfHubHTTPError)):
        return error.__cause__
    if not isinstance(error, httpx.HTTPError) and (route := _XET_TOKEN_ROUTE.search(str(error))):
        try:
            url, timeout = constants.ENDPOINT + route[0], constants.HF_HUB_DOWNLOAD_TIMEOUT
            headers = build_hf_headers(token=token)
            hf_raise_for_status(get_session().get(url, headers=headers, timeout=timeout))
        except errors.HfHubHTTPError as refusal:
            return refusal
        except (httpx.HTTPError, *_MISSHAPEN):
            pass
    return error


def _message(error: BaseException, repo: str, revision: str | None, writing: bool) -> str:
    if isinstance(error, errors.HfHubHTTPError):
        return _refusal(error, repo, revision, writing)
    if isinstance(error, errors.HFValidationError):
        return f"{repo} is not a valid Hub id. Write it like org/name."
    if isinstance(error, errors.LocalTokenNotFoundError):
        return f"There is no token for {repo}: {_LOG_IN}."
    # Never these errors' own text, which may quote the token's header.
    if isinstance(error, httpx.LocalProtocolError | UnicodeEncodeError):
        return f"The token or a name has characters that can't be sent: check them, or {_LOG_IN}."
    if isinstance(error, httpx.UnsupportedProtocol | httpx.InvalidURL):
        return "The Hub's address is not valid. Set HF_ENDPOINT to an https:// URL, or unset it."
    if isinstance(error, (errors.LocalEntryNotFoundError, *_UNREACHABLE)):
        lacking = "" if writing else f", and {repo} is neither a folder here nor fully in the cache"
        return (
            f"The Hub can't be reached{lacking}. Check the network, HF_ENDPOINT and HF_HUB_OFFLINE."
        )
    if str(error).startswith("LFS batch API"):  # a refusal, inside a reply that says 200
        return f"The Hub refuses files for {repo} ({_one_line(str(error))}). {_CORRECT}"
    if isinstance(error, (*_GARBLED, *_MISSHAPEN)):
        return (
            f"The reply about {repo} is garbled or not the Hub's ({type(error).__name__}). Check "
            f"HF_ENDPOINT and any proxy or sign-in page on the way, and {_AGAIN}."
        )
    if isinstance(error, httpx.HTTPError):
        return (
            f"The connection to the Hub failed ({type(error).__name__}) for {repo}. Check the "
            f"network and {_AGAIN}."
        )
    if "(os error " in str(error) and "Request error" not in str(error):
        cure = "Check the space and permissions of HF_HOME"
    elif "Consistency check" in str(error):  # the client's own advice is for programmers
        return f"A file of {repo} arrived with the wrong size. Check any proxy, and {_AGAIN}."
    else:
        cure = "Check the network, or set HF_HUB_DISABLE_XET=1 to go without Xet,"
    return f"A transfer for {repo} failed ({_one_line(str(error))}). {cure} and {_AGAIN}."


def _refusal(error: errors.HfHubHTTPError, repo: str, revision: str | None, writing: bool) -> str:
    status, reason = error.response.status_code, reason_of(error)
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated ({reason}). Accept its terms on its Hub page, then {_LOG_IN}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no revision {revision}. Its Hub page lists its branches and tags."
    if is_from_storage(error):
        return f"The Hub's file storage keeps refusing {repo} ({reason}). Wait, then {_AGAIN}."
    if status in PASSING or status >= 500:
        return f"The Hub can't serve {repo} now ({reason}). Wait, then {_AGAIN}."
    refused = f"You can't write to {repo}" if writing else f"The Hub refuses {repo}"
    if status not in (401, 404) and error.server_message:
        return f"{refused} ({reason}). {_CORRECT}"
    if writing:
        return f"{refused} ({reason}). Check its name, and {_LOG_IN} with a write token."
    if status == 404 or isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{repo} is neither a folder here nor a model that the Hub will show you ({reason}). "
            f"Check the spelling; if it is private, {_LOG_IN}."
        )
    return f"{refused} ({reason}). Check any proxy on the way, or {_LOG_IN}."


def _one_line(text: str) -> str:
    """Without the signatures that storage URLs carry."""
    text = " ".join(re.sub(r"\?\S*=\S*", "", text[:2000]).split()).rstrip(".")
    return text if len(text) <= 400 else f"{text[:400]}..."
