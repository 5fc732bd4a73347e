"""A Hub repo at one commit: small files come through the cache, and weights by range."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from huggingface_hub import HfApi, errors, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers

from shardprep.hub.failures import UNREACHABLE, explaining_hub_errors, patiently
from shardprep.hub.remote_file import RangeIgnored, RemoteFile
from shardprep.messages import say
from shardprep.source.files import File, LocalFile
from shardprep.source.repository import Origin, Repository, StrPath, is_inside


class _Cached(LocalFile):
    """Stamped like the same file read by range, so that a split can resume either way."""

    def __init__(self, path: Path, name: str) -> None:
        super().__init__(path)
        self.name = name

    def stamp(self) -> str:
        return File.stamp(self)


class HubRepository(Repository):
    def __init__(
        self,
        repo: str,
        markers: tuple[str, ...],
        revision: str | None,
        pinned: str | None,
        token: str | bool | None,
        cache: StrPath | None,
        download: bool,
    ) -> None:
        self.label, self._revision, self._token = repo, revision, token
        self._cache = None if cache is None else Path(cache)
        self._download, self._ranges_work = download, False
        api, snapshot = HfApi(token=token), None
        with self._explaining():
            # A download by the revision's name also records its commit, for use offline.
            for marker in markers:
                with suppress(errors.RemoteEntryNotFoundError):
                    snapshot = self._download_at(marker, pinned or revision).parent
            if snapshot:
                self._commit = snapshot.name
            else:
                self._commit = str(patiently(lambda: api.model_info(repo, revision=revision)).sha)
            try:
                tree = patiently(
                    lambda: list(api.list_repo_tree(repo, recursive=True, revision=self._commit))
                )
                sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
            except UNREACHABLE:
                if snapshot is None:
                    raise
                paths = (path for path in snapshot.rglob("*") if path.is_file())
                sizes = {p.relative_to(snapshot).as_posix(): p.stat().st_size for p in paths}
                self.missing_advice = "The Hub can't be reached, and the cache has only part of it."
        self._sizes = {name: size for name, size in sizes.items() if is_inside(name)}
        self.origin = Origin(repo, self._commit)

    def names(self) -> list[str]:
        return sorted(self._sizes)

    def has(self, name: str) -> bool:
        return isinstance(name, str) and name in self._sizes

    def size(self, name: str) -> int:
        return self._sizes[name]

    def local_path(self, name: str) -> Path:
        with self._explaining():
            return self._download_at(name, self._commit)

    def fetch(self, names: list[str]) -> Path:
        present = list(filter(self.has, names))
        with ThreadPoolExecutor(4) as pool:
            paths = list(pool.map(self.local_path, present))
        return paths[0].parents[present[0].count("/")]

    def file(self, name: str) -> File:
        label = f"{self.label}/{name}"
        cached = try_to_load_from_cache(self.label, name, self._cache, self._commit)
        if not self._download and not isinstance(cached, str):
            url = hf_hub_url(self.label, name, revision=self._commit)
            headers = build_hf_headers(token=self._token)
            remote = RemoteFile(label, self._sizes[name], url, headers, self._explaining)
            try:
                if not self._ranges_work:
                    remote.read(0, min(1, remote.size))
                self._ranges_work = True
                return remote
            except RangeIgnored:
                say("This server can't send ranges, so the weights go through the Hub cache.")
                self._download = True
        return _Cached(self.local_path(name), label)

    def _download_at(self, name: str, revision: str | None) -> Path:
        def download() -> str:
            return hf_hub_download(
                self.label, name, revision=revision, token=self._token, cache_dir=self._cache
            )

        return Path(patiently(download))

    def _explaining(self) -> AbstractContextManager[None]:
        return explaining_hub_errors(self.label, self._revision)
