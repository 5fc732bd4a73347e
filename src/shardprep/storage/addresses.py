"""The forms in which users say where something is."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from shardprep.base.errors import ShardprepError
from shardprep.storage.location import Origin

StrPath = str | os.PathLike[str]

HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(?:/\w[\w.-]*|$))(?:/(?P<subfolder>.+?)/?)?", re.ASCII)
_SCHEME = re.compile(r"([A-Za-z][\w+.:-]*:)/", re.ASCII)


class StoreUrl(NamedTuple):
    scheme: str
    bucket: str
    prefix: str  # with no slash at either end

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.prefix}".rstrip("/")


def store_url(address: StrPath) -> StoreUrl | None:
    text = os.fspath(address)
    if (scheme := _scheme_of(text)) not in ("s3", "gs", "az"):
        return None
    bucket, *folders = [part for part in text[3:].split("/") if part] or [""]
    if "?" in text or ":" in bucket or "@" in bucket:
        raise ShardprepError(
            f"{without_secrets(text)} was given with credentials or options in it. Leave them out, "
            "and set the cloud's usual environment variables instead."
        )
    if (
        not re.fullmatch(r"[\w.-]+", bucket, re.A)
        or not text.isprintable()
        or {".", ".."} & {*folders}
    ):
        raise ShardprepError(
            f"{without_secrets(text)} is not valid. Write it like {scheme}://bucket/folder."
        )
    return StoreUrl(scheme, bucket, "/".join(folders))


def without_secrets(url: StrPath) -> str:
    """Less any user, password and query, which may be a signature."""
    return re.sub(r"(?s)(:/+).*@", r"\1", os.fspath(url).partition("?")[0])


def _scheme_of(text: str) -> str | None:
    # A Path has already turned the URL's two slashes into one.
    url = _SCHEME.match(text)
    return url[1][:-1].lower() if url and ("://" in text or not os.path.isdir(url[1])) else None


def local_path(address: StrPath) -> Path:
    """With `~` expanded. A URL is refused, since it would pass for a folder called `ftp:`."""
    text = os.fspath(address)
    if _scheme_of(text):
        raise ShardprepError(
            f"{without_secrets(text)} is a URL that can't be used here. Give a local folder, or "
            "for a model or shards an s3://, gs:// or az:// URL."
        )
    expanded = os.path.expanduser(text)
    if expanded.startswith("~") and not os.path.exists(user := expanded.partition("/")[0]):
        raise ShardprepError(f"{text}: there is no home folder {user}. Write the path in full.")
    return Path(expanded)


def recorded_commit(address: StrPath, origins: Sequence[Origin]) -> str | None:
    commits = (origin.commit for origin in origins if origin.name == address)
    return None if os.path.exists(address) else next(commits, None)
