"""A model's files by name, in a local folder or on the Hub."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from shardprep.base.errors import ShardprepError, UsageError
from shardprep.checkpoints.weights_file import LFS_POINTER, lfs_pointer
from shardprep.storage.files import File, LocalFile, too_large

StrPath = str | os.PathLike[str]

HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(?:/\w[\w.-]*|$))(?:/(?P<subfolder>.+?)/?)?", re.ASCII)
_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})$")
_SCHEME = re.compile(r"([A-Za-z][\w+.:-]*:)/", re.ASCII)
_HUB_PAGE = re.compile(
    r"(?:https?://[^/]+|hf:/)/(?P<repo>[\w.-]+/[\w.-]+?)(?:\.git)?"
    r"(?:/tree/(?P<revision>[^/?#]+))?/?(?:[?#].*)?"
)
_NO_SIDE_FILES = (".", "rank-", "checkpoint-")  # how the names of such folders begin
TEMPLATES = "additional_chat_templates"


class Unavailable(ShardprepError):
    """The server failed or refused. That says nothing about the files, and may hit each in turn."""


@dataclass(frozen=True)
class Origin:
    name: str  # a Hub id, or a folder's last component: never a local path
    commit: str | None = None  # set for Hub models only

    @property
    def short_name(self) -> str:
        """For a new folder: `name` for org/name, and `name-sub` for org/name/sub."""
        return "-".join(self.name.split("/")[1:]) or self.name


def is_inside(name: object) -> bool:
    """Whether a name from an index or manifest stays within its folder."""
    return (
        isinstance(name, str)
        and name.isprintable()
        and not re.search(r"[\\:]", name)
        and all(0 < len(p.encode()) < 256 and p not in (".", "..") for p in name.split("/"))
        and len(name) < 1024
    )


class Repository(ABC):
    label: str  # for messages
    origin: Origin
    folder: Path | None = None
    chosen_file: str | None = None  # when the user pointed at one weights file
    missing_advice: str | None = None  # why a file that should be there may not be
    whole: "Repository | None" = None  # the Hub repo of which this is a subfolder

    @abstractmethod
    def names(self) -> list[str]:
        """Sorted; at least the top level, and the side files up to two folders deep."""

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def local_path(self, name: str) -> Path: ...

    @abstractmethod
    def fetch(self, names: list[str]) -> Path:
        """A local folder that holds those of the files that exist."""

    def size(self, name: str) -> int:
        return self.local_path(name).stat().st_size

    def file(self, name: str) -> File:
        return LocalFile(self.local_path(name))

    def read(self, name: str, limit: int) -> bytes:
        if self.size(name) > limit:
            raise too_large(f"{self.label}/{name}", "its size", limit)
        data = self.local_path(name).read_bytes()
        if data.startswith(LFS_POINTER):
            raise lfs_pointer(f"{self.label}/{name}")
        return data


class Folder(Repository):
    folder: Path

    def __init__(self, path: Path) -> None:
        if path.is_file():
            # One file of an indexed set, like any JSON file, stands for its folder.
            if path.suffix != ".json" and not re.search(r"-\d+-of-\d+\.\w+$", path.name):
                self.chosen_file = path.name
            path = path.parent
        self.folder, self.label = path, str(path)
        self.origin = Origin(Path(os.path.abspath(path)).name)
        if cached := _SNAPSHOT.search(path.resolve().as_posix()):
            self.origin = Origin(cached[1].replace("--", "/"), cached[2])

    def names(self) -> list[str]:
        names = os.listdir(self.folder)
        # A folder that can't be read, such as lost+found, is passed over.
        for where, folders, files in os.walk(self.folder, followlinks=True):
            parts = Path(where).relative_to(self.folder).parts
            folders[:] = [f for f in folders if len(parts) < 2 and not f.startswith(_NO_SIDE_FILES)]
            names += ["/".join((*parts, file)) for file in files if parts]
        return sorted(names)

    def has(self, name: str) -> bool:
        return is_inside(name) and (self.folder / name).is_file()

    def local_path(self, name: str) -> Path:
        return self.folder / name

    def fetch(self, names: list[str]) -> Path:
        return self.folder


def local_path(location: StrPath) -> Path:
    """With `~` expanded. A URL is refused, since it would pass for a folder called `s3:`."""
    text = os.fspath(location)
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


def open_repository(
    location: StrPath,
    markers: tuple[str, ...],
    revision: str | None = None,
    *,
    token: str | bool | None = None,
    cache: StrPath | None = None,
    pinned: str | None = None,
    download: bool = False,
) -> Repository:
    """A folder if there is one, else a Hub repo or one of its subfolders.

    `markers` are small files that it probably has. `pinned` is the commit that another process
    has found `revision` to be.
    """
    if page := _HUB_PAGE.fullmatch(os.fspath(location)):
        branch = "" if page["revision"] in (None, "main") else f" with revision {page['revision']}"
        raise ShardprepError(
            f"{location} is a URL. For a model on the Hub, give its id: {page['repo']}{branch}. "
            "From anywhere else, copy the files to a local folder and give that."
        )
    path = local_path(location)
    if str(location) and path.exists():
        if revision is not None:
            raise UsageError(f"A revision applies to Hub repos, and {path} is local. Leave it out.")
        return Folder(path)
    hub_id = HUB_ID.fullmatch(location) if isinstance(location, str) else None
    repo, subfolder = hub_id.groups("") if hub_id else ("", "")
    if not repo or (subfolder and (os.path.isdir(repo) or not is_inside(subfolder))):
        raise ShardprepError(
            f"{location} does not exist. Give a folder, or a Hub id such as facebook/opt-13b."
        )
    from shardprep.storage.hub.repository import HubRepository  # the Hub client is slow to import
    from shardprep.storage.hub.subfolder import Subfolder

    whole = HubRepository(repo, subfolder, markers, revision, pinned, token, cache, download)
    return Subfolder(whole, subfolder, markers) if subfolder else whole


def recorded_commit(location: StrPath, origins: Sequence[Origin]) -> str | None:
    commits = (origin.commit for origin in origins if origin.name == location)
    return None if os.path.exists(location) else next(commits, None)
