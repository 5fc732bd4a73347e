"""A Hub repo at one commit: small files come through the cache, and weights by range."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from shardprep.base.errors import ShardprepError, some_of
from shardprep.base.json_files import is_count
from shardprep.base.messages import say
from shardprep.storage.addresses import StrPath, local_path
from shardprep.storage.files import File, damaged, unwritable_cache
from shardprep.storage.hub.failures import explaining_hub_errors
from shardprep.storage.hub.remote_file import RangeIgnored, RemoteFile
from shardprep.storage.hub.retries import is_left_by_the_client, with_retries
from shardprep.storage.local.file import LocalCopy, LocalFile
from shardprep.storage.local.folder import Folder
from shardprep.storage.location import Location, Origin, Unavailable, is_inside
from shardprep.storage.stream import as_stream

_WEIGHTS = (".safetensors", ".bin", ".pt")
# An index or manifest named it.
_ONE_OF_A_SET = re.compile(r"(^|/)rank-\d+/|-\d+-(of|part)-\d+\.\w+$")


class _Cached(LocalFile):
    """Known like the same file read by range, so that a split can resume either way."""

    def __init__(self, path: Path, name: str) -> None:
        super().__init__(path)
        self.name = name

    def identity(self) -> str:
        return File.identity(self)

    def stamp(self) -> str:
        return File.stamp(self)


class HubRepository(Location):
    """The Hub is asked only for what the cache can't tell, so cached shards outlast an outage."""

    parallel_reads = 8

    def __init__(
        self,
        repo: str,
        subfolder: str,
        markers: tuple[str, ...],
        revision: str | None,
        pinned: str | None,
        token: str | bool | None,
        cache: StrPath | None,
        download: bool,
    ) -> None:
        self.label, self._revision, self._token = repo, revision, token
        self._asked_for = f"{repo}/{subfolder}" if subfolder else repo
        self._cache = None if cache is None else local_path(cache)
        self._download, self._ranges_work = download, False
        self._listed: dict[str, RepoFile] | None = None
        self._stand_in: list[str] = []  # the cache's files, once the Hub has failed to list its own
        # The commit's folder in the cache. A download by the revision's name also records the
        # commit, and falls back on that record.
        self._snapshot: Path | None = None
        with self._explaining():
            for marker in markers:
                name = f"{subfolder}/{marker}" if subfolder else marker
                # Once one is found, a Hub that can't be asked for another is no obstacle.
                unasked: list[type[Exception]] = (
                    [errors.LocalEntryNotFoundError] if self._snapshot else []
                )
                with suppress(errors.RemoteEntryNotFoundError, *unasked):
                    commit = self._snapshot.name if self._snapshot else pinned or revision
                    path = self._download_at(name, commit)
                    self._snapshot = path.parents[name.count("/")]
            self._commit = self._snapshot.name if self._snapshot else pinned or self._ask_commit()
        self.origin, self.pinned = Origin(repo, self._commit), self._commit
        if self._snapshot is None:
            self.missing_advice = self._point_to_subfolders(markers)

    def names(self) -> list[str]:
        return sorted(self._listing() or self._stand_in)

    def has(self, name: str) -> bool:
        if not is_inside(name):
            return False
        if self._in_cache(name):
            return True
        return name in self._listing(needed=bool(_ONE_OF_A_SET.search(name)))

    def size(self, name: str) -> int:
        listed = (self._listed or {}).get(name)
        return listed.size if listed else self._copy_of(name).stat().st_size

    def local_path(self, name: str) -> Path:
        if (cached := self._in_cache(name)) and _has_rotted(cached):
            self.refetch(name)
            if _has_rotted(cached):
                raise damaged(str(cached), "its sha256 is not the Hub's, even when fetched again")
        return self._copy_of(name)

    def _copy_of(self, name: str) -> Path:
        """One that is cached already is taken unread, as the weights in a local folder are."""
        if cached := self._in_cache(name):
            return cached
        # The client checks only the size, and a damaged file would stay in the cache for good.
        listed = (self._listed or {}).get(name)
        for again in (False, True):
            with self._explaining():
                path = self._download_at(name, self._commit, again)
            if not (listed and listed.lfs) or same_contents(listed, LocalFile(path)):
                return path
        for wrong in (path.resolve(), path):
            wrong.unlink(missing_ok=True)
        raise ShardprepError(
            f"{self.label}/{name} arrived damaged twice: its sha256 is not the Hub's. Check any "
            "proxy on the way, and run the same command again."
        )

    def fetch(self, names: list[str]) -> Path:
        def download(name: str) -> None:
            with self._explaining(), suppress(errors.RemoteEntryNotFoundError):
                self._download_at(name, self._commit)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(download, names))
        assert self._snapshot  # the names come from a manifest, which is the marker
        return self._snapshot

    def refetch(self, name: str) -> bool:
        if not (is_inside(name) and (path := self._in_cache(name))):
            return False
        say(f"The cached copy of {self.label}/{name} is damaged, so it is fetched again.")
        try:
            with self._explaining():
                self._download_at(name, self._commit, again=True)
        except Unavailable as error:
            raise Unavailable(f"{path} is damaged, and can't be fetched again. {error}") from None
        return True

    def file(self, name: str) -> File:
        label = f"{self.label}/{name}"
        if not self._download and not self._in_cache(name):
            url = hf_hub_url(self.label, name, revision=self._commit)
            headers = build_hf_headers(token=self._token)
            remote = RemoteFile(label, self.size(name), url, headers, self._explaining)
            try:
                if not self._ranges_work:
                    remote.read(0, min(1, remote.size))
                self._ranges_work = True
                return remote
            except RangeIgnored:
                say("This server can't send ranges, so the weights go through the Hub cache.")
                self._download = True
        return _Cached(self._copy_of(name), label)

    def whole_file(self, name: str) -> File:
        return self.local_file(name)

    def for_loading(self, names: list[str]) -> Location:
        return Folder(self.fetch(names).absolute(), copy_of=self)

    def local_file(self, name: str) -> File:
        return LocalCopy(self.local_path(name), lambda: self._commit)

    def _listing(self, needed: bool = False) -> dict[str, RepoFile]:
        """Empty if the Hub fails and the cache stands in, which it can't for a `needed` file."""
        if self._listed is None and (needed or not self._stand_in):
            cached = _files_in(self._snapshot) if self._snapshot else []
            retry = needed or not any(name.endswith(_WEIGHTS) for name in cached)
            ask = partial(list_files, self.label, self._commit, self._token)
            try:
                with self._explaining():
                    files = with_retries(ask) if retry else ask()
            except Unavailable as error:
                if needed or not cached:
                    raise
                self._stand_in, self.missing_advice = cached, str(error)
                if not constants.HF_HUB_OFFLINE:
                    say(f"Warning: the Hub fails to list {self.label}. Using only what is cached.")
            else:
                self._listed = {name: file for name, file in files.items() if is_inside(name)}
                self.missing_advice = None
        return self._listed or {}

    def _point_to_subfolders(self, markers: tuple[str, ...]) -> str | None:
        paths = (name.rpartition("/") for name in self.names())
        found = [f"{self.label}/{folder}" for folder, _, file in paths if file in markers]
        return f"Did you mean {some_of(found)}?" if found else None

    def _ask_commit(self) -> str:
        api, timeout = HfApi(token=self._token), constants.HF_HUB_ETAG_TIMEOUT
        ask = partial(api.model_info, self.label, revision=self._revision, timeout=timeout)
        if not re.fullmatch("[0-9a-f]{40,64}", commit := str(with_retries(ask).sha)):
            raise ValueError("not a commit")
        return commit

    def _in_cache(self, name: str) -> Path | None:
        path = try_to_load_from_cache(self.label, name, self._cache, self._commit)
        return Path(path) if isinstance(path, str) else None

    def _download_at(self, name: str, revision: str | None, again: bool = False) -> Path:
        def download() -> str:
            return hf_hub_download(
                self.label,
                name,
                revision=revision,
                token=self._token,
                cache_dir=self._cache,
                force_download=again,
            )

        try:
            return Path(with_retries(download, is_left_by_the_client))
        except OSError as error:
            if not error.errno:  # the client's own errors are OSErrors too
                raise
            cache = self._cache or constants.HF_HUB_CACHE
            raise unwritable_cache(f"{self.label}/{name}", cache, error, "HF_HUB_CACHE") from None

    def _explaining(self) -> AbstractContextManager[None]:
        return explaining_hub_errors(self._asked_for, self._revision, self._token)


def _has_rotted(path: Path) -> bool:
    """The cache keeps a large file under its sha256, and links to that."""
    if not (path.is_symlink() and re.fullmatch("[0-9a-f]{64}", expected := path.readlink().name)):
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() != expected


def _files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def list_files(repo: str, revision: str, token: str | bool | None = None) -> dict[str, RepoFile]:
    """`HfApi.list_repo_tree`, but with a time-out, and no retries of its own."""
    url = f"{constants.ENDPOINT}/api/models/{repo}/tree/{quote(revision, safe='')}?recursive=true"
    entries, seen = [], set()
    while url:
        seen.add(url)
        response = get_session().get(
            url, headers=build_hf_headers(token=token), timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        )
        hf_raise_for_status(response)
        page, url = response.json(), response.links.get("next", {}).get("url", "")
        if not isinstance(page, list) or url in seen:
            raise ValueError("not a listing")
        entries += page
    files = [RepoFile(**e) for e in entries if e["type"] == "file"]  # type: ignore[no-untyped-call]
    if not all(isinstance(file.path, str) and is_count(file.size) for file in files):
        raise ValueError("not a listing")
    return {file.path: file for file in files}


def same_contents(file: RepoFile, ours: File) -> bool:
    if file.size != ours.size:
        return False
    git_blob = hashlib.sha1(b"blob %d\0" % file.size, usedforsecurity=False)
    digest = hashlib.file_digest(as_stream(ours), "sha256" if file.lfs else lambda: git_blob)
    return digest.hexdigest() == (file.lfs.sha256 if file.lfs else file.blob_id)
