"""Turns the client's errors into one message, with the service's own reason and a cure.

The client's text holds URLs, and a reply may quote keys and signatures, so only chosen pieces of
either are passed on.
"""

import html
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from obstore.exceptions import BaseError

from shardprep.storage.destination import UploadBroke
from shardprep.storage.location import Unavailable

_AGAIN = "run the same command again: it keeps what is done"
_SECRET_NAME = re.compile(r"(AWS|AZURE|GOOGLE)_.*(KEY|KEY_ID|SECRET|TOKEN|CONNECTION_STRING)")
_NO_REPLY = re.compile("HttpError|HTTP error: ")
_SETTINGS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS, or `gcloud auth application-default login`",
    "az": "AZURE_STORAGE_ACCOUNT_NAME with its key or `az login`, or "
    "AZURE_STORAGE_CONNECTION_STRING",
}
_ENDPOINTS = {"s3": "AWS_ENDPOINT_URL", "gs": "GOOGLE_BASE_URL", "az": "AZURE_STORAGE_ENDPOINT"}


@contextmanager
def explaining_store_errors(url: str, writing: bool = False) -> Iterator[None]:
    """For calls of the client alone: around other code, it would blame the store for a bug."""
    try:
        yield
    except (BaseError, OSError, ValueError) as error:
        kind = UploadBroke if writing and is_worth_repeating(error) else Unavailable
        raise kind(_message(str(error), url, writing)) from None


def is_worth_repeating(error: Exception) -> bool:
    """The connection broke, and the client gave up with retries and time to spare."""
    is_spent = re.search(r"after (\d+) retries, max_retries: \1\b|TimedOut|timed out", str(error))
    return bool(_NO_REPLY.search(str(error))) and not is_spent


def unusable_settings(url: str, reason: str) -> Unavailable:
    return Unavailable(
        f"There are no usable credentials for {url} ({one_line(reason)}). Check "
        f"{_SETTINGS[url[:2]]}."
    )


def check_endpoint(url: str, endpoint: str) -> None:
    if not re.fullmatch(r"https?://([\w.-]+|\[[\w:.]+\])(:\d{1,5})?(/[\w./-]*)?", endpoint, re.A):
        raise Unavailable(
            f"The endpoint for {url} is not valid. Set {_ENDPOINTS[url[:2]]} to a URL such as "
            "http://host:9000, or unset it."
        )


def one_line(text: str) -> str:
    text = re.sub(r"\?\S*=\S*", "", text.strip().partition("\n")[0])
    for name, value in os.environ.items():
        if _SECRET_NAME.fullmatch(name) and len(value.strip()) > 7:
            text = text.replace(value.strip(), f"<{name}>")
    return text[:400].rstrip(". ")


def _element(name: str, text: str) -> str:
    found = re.search(f"<{name}>(.*?)</{name}>", text, re.S)
    return one_line(html.unescape(found[1])) if found else ""


def _message(text: str, url: str, writing: bool) -> str:
    summary, _, details = text.partition("\nDebug source:")
    code, scheme = _element("Code", summary), url[:2]
    if re.search(
        "token request|Azure CLI|service account|credential", summary.partition("http")[0]
    ):
        return str(unusable_settings(url, summary))
    if found := re.search(r"status code: (\d{3}) ?([\w ]*)", summary):
        said = ": ".join(filter(None, (code or found[2], _element("Message", summary))))
        return _refusal(int(found[1]), code, f"HTTP {found[1]} {said}".strip(), url, writing)
    if _NO_REPLY.search(text):
        causes = re.findall(r'(?:message|error): "(.+)"|(TimedOut|InvalidCertificate)', details)
        reason = one_line("".join(causes[-1])) if causes else "the connection was dropped"
        return (
            f"The store of {url} can't be reached ({reason}). Check the network and "
            f"{_ENDPOINTS[scheme]}, then {_AGAIN}."
        )
    return (
        f"The store of {url} gave no usable answer ({code or one_line(summary)}). Check "
        f"{_ENDPOINTS[scheme]} and any proxy on the way, then {_AGAIN}."
    )


def _refusal(status: int, code: str, reason: str, url: str, writing: bool) -> str:
    if code in ("NoSuchBucket", "ContainerNotFound"):
        return f"The bucket of {url} does not exist ({reason}). Check its name, or create it."
    if code in ("NoSuchUpload", "InvalidBlockList"):
        return (
            f"The upload of {url} was ended from elsewhere ({reason}), as by another shardprep "
            f"that took over. When that has finished, {_AGAIN}."
        )
    if status in (408, 429) or status >= 500:
        return f"The store can't serve {url} now ({reason}). Wait, then {_AGAIN}."
    refused = f"You can't write to {url}" if writing else f"The store refuses {url}"
    if status in (401, 403):
        return f"{refused} ({reason}). Check {_SETTINGS[url[:2]]}, and what they are allowed."
    return f"{refused} ({reason}). Put that right, then {_AGAIN}."
