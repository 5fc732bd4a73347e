"""The forms in which users say where something is."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from shardprep.base.errors import ShardprepError
from shardprep.storage.location import Origin

StrPath = str | os.PathLike[str]

HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(?:/\w[\w.-]*|$))(?:/(?P<subfolder>.+?)/?)?", re.ASCII)
_SCHEME = re.compile(r"([A-Za-z][\w+.:-]*:)/", re.ASCII)


def local_path(address: StrPath) -> Path:
    """With `~` expanded. A URL is refused, since it would pass for a folder called `s3:`."""
    text = os.fspath(address)
    # A Path has already turned the URL's two slashes into one.
    if (url := _SCHEME.match(text)) and ("://" in text or not os.path.isdir(url[1])):
        raise ShardprepError(
            f"{text} is a URL, which shardprep can't read or write. Give a local folder, and copy "
            "the files to or from there with the store's own tool."
        )
    expanded = os.path.expanduser(text)
    if expanded.startswith("~") and not os.path.exists(user := expanded.partition("/")[0]):
        raise ShardprepError(f"{text}: there is no home folder {user}. Write the path in full.")
    return Path(expanded)


def recorded_commit(address: StrPath, origins: Sequence[Origin]) -> str | None:
    commits = (origin.commit for origin in origins if origin.name == address)
    return None if os.path.exists(address) else next(commits, None)
