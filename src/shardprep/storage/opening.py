"""From an address to its store. docs/architecture.md says how to add one."""

import os
import re

from shardprep.base.errors import ShardprepError, UsageError
from shardprep.storage.addresses import HUB_ID, StrPath, local_path
from shardprep.storage.destination import Destination
from shardprep.storage.local.destination import OutputFolder
from shardprep.storage.local.folder import Folder
from shardprep.storage.location import Location, is_inside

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
    """A folder if there is one, else a Hub repo or one of its subfolders.

    `markers` are small files that it probably has. `pinned` is the commit that another process
    has found `revision` to be.
    """
    if page := _HUB_PAGE.fullmatch(os.fspath(address)):
        branch = "" if page["revision"] in (None, "main") else f" with revision {page['revision']}"
        raise ShardprepError(
            f"{address} is a URL. For a model on the Hub, give its id: {page['repo']}{branch}. "
            "From anywhere else, copy the files to a local folder and give that."
        )
    path = local_path(address)
    if str(address) and path.exists():
        if revision is not None:
            raise UsageError(f"A revision applies to Hub repos, and {path} is local. Leave it out.")
        return Folder(path)
    hub_id = HUB_ID.fullmatch(address) if isinstance(address, str) else None
    repo, subfolder = hub_id.groups("") if hub_id else ("", "")
    if not repo or (subfolder and (os.path.isdir(repo) or not is_inside(subfolder))):
        raise ShardprepError(
            f"{address} does not exist. Give a folder, or a Hub id such as facebook/opt-13b."
        )
    from shardprep.storage.hub.repository import HubRepository  # the Hub client is slow to import
    from shardprep.storage.hub.subfolder import Subfolder

    whole = HubRepository(repo, subfolder, markers, revision, pinned, token, cache, download)
    return Subfolder(whole, subfolder, markers) if subfolder else whole


def open_destination(address: StrPath) -> Destination:
    return OutputFolder(local_path(address))
