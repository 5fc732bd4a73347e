"""From an address to its store. docs/architecture.md says how to add one."""

import os
import re
from difflib import get_close_matches
from pathlib import Path

from shardprep.base.errors import ShardprepError, UsageError, needing_extra
from shardprep.base.file_names import JOURNAL, MANIFEST, SUCCESSOR
from shardprep.storage.addresses import HUB_ID, StrPath, local_path, store_url, without_secrets
from shardprep.storage.destination import Destination
from shardprep.storage.local.destination import OutputFolder
from shardprep.storage.local.folder import Folder
from shardprep.storage.location import Location, Unavailable, is_inside

_HUB_PAGE = re.compile(
    r"(?:https?://[^/]+|hf:/)/(?P<repo>[\w.-]+/[\w.-]+?)(?:\.git)?"
    r"(?:/tree/(?P<revision>[^/?#]+))?/?(?:[?#].*)?"
)


def open_location(
    address: StrPath,
    markers: tuple[str, ...],
    revision: str | None = None,
    *,
    token: str | bool | None = None,
    cache: StrPath | None = None,
    pinned: str | None = None,
    download: bool = False,
) -> Location:
    """A bucket's prefix, or a folder if there is one, else a Hub repo or one of its subfolders.

    `markers` are small files that it probably has. `pinned` is the commit that another process
    has found `revision` to be.
    """
    if url := store_url(address):
        if revision is not None:
            raise UsageError(f"A revision applies to Hub repos, and {url} is none. Leave it out.")
        with needing_extra("cloud"):
            from shardprep.storage.cloud.prefix import open_prefix

            prefix = open_prefix(url, cache)
        if _is_switching(prefix):
            inner = f"{prefix.url.prefix}/{SUCCESSOR}".lstrip("/")
            return open_prefix(prefix.url._replace(prefix=inner), cache)
        return prefix
    if page := _HUB_PAGE.fullmatch(os.fspath(address)):
        branch = "" if page["revision"] in (None, "main") else f" with revision {page['revision']}"
        raise ShardprepError(
            f"{without_secrets(address)} is a URL. For a model on the Hub, give its id: "
            f"{page['repo']}{branch}. For one in a bucket, give its s3://, gs:// or az:// URL."
        )
    path = local_path(address)
    if str(address) and path.exists():
        if revision is not None:
            raise UsageError(f"A revision applies to Hub repos, and {path} is local. Leave it out.")
        folder = Folder(path)
        return Folder(folder.path / SUCCESSOR) if _is_switching(folder) else folder
    hub_id = HUB_ID.fullmatch(address) if isinstance(address, str) else None
    repo, subfolder = hub_id.groups("") if hub_id else ("", "")
    if not repo or (subfolder and (os.path.isdir(repo) or not is_inside(subfolder))):
        raise ShardprepError(
            f"{address} does not exist.{_did_you_mean(path)} Give a folder, or a Hub id such as "
            "facebook/opt-13b."
        )
    from shardprep.storage.hub.repository import HubRepository  # the Hub client is slow to import
    from shardprep.storage.hub.subfolder import Subfolder

    try:
        whole = HubRepository(repo, subfolder, markers, revision, pinned, token, cache, download)
    except Unavailable as error:
        # Nearly every Hub id has an owner, and few owners are also a folder here.
        if "/" in repo and not os.path.isdir(path.parts[0]) and not _did_you_mean(path):
            raise
        raise Unavailable(
            f"{path.absolute()} does not exist.{_did_you_mean(path)} It was also tried as a Hub "
            f"id: {error}"
        ) from None
    return Subfolder(whole, subfolder, markers) if subfolder else whole


def _did_you_mean(path: Path) -> str:
    """Names the existing path that is spelt nearly like this one, if there is one."""
    found = Path()
    for part in path.parts:
        if not os.path.exists(found / part):
            try:
                (part,) = get_close_matches(part, os.listdir(found), n=1, cutoff=0.8)
            except (OSError, ValueError):
                return ""
        found /= part
    return f" Did you mean {found}?" if path.parts else ""


def _is_switching(folder: Location) -> bool:
    """Whether a --force is replacing its shards with those of the subfolder, which are whole."""
    is_unfinished = folder.has(JOURNAL) and not folder.has(MANIFEST)
    return is_unfinished and folder.has(f"{SUCCESSOR}/{MANIFEST}")


def is_own_folder(address: StrPath) -> bool:
    """One that a split could have written, as no Hub repo is."""
    return bool(store_url(address)) or local_path(address).is_dir()


def open_destination(address: StrPath) -> Destination:
    if url := store_url(address):
        with needing_extra("cloud"):
            from shardprep.storage.cloud.destination import OutputPrefix

            return OutputPrefix(url)
    return OutputFolder(local_path(address))
