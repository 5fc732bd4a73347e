"""Sends a shard folder to the Hub, with the manifest last."""

import glob
import hashlib
from contextlib import AbstractContextManager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import validate_repo_id

from shardprep.errors import ShardprepError, some_of
from shardprep.folder.manifest import MANIFEST, Manifest
from shardprep.hub.card import model_card
from shardprep.hub.failures import explaining_hub_errors, patiently
from shardprep.messages import say

CARD = "README.md"
LARGEST_FILE = 50 * 10**9  # the Hub client can't download more without Xet


class Upload:
    def __init__(self, repo: str, branch: str | None = None) -> None:
        self._api, self._repo, self._branch = HfApi(), repo, branch
        with self._explaining():
            validate_repo_id(repo)

    def claim_repo(self, public: bool) -> str:
        """Create the repo if need be, prove that we may write to it, and return its URL."""
        with self._explaining():
            url = patiently(
                lambda: self._api.create_repo(self._repo, private=not public, exist_ok=True)
            )
            self._repo = url.repo_id
            # `create_repo` also succeeds on someone else's existing repo.
            patiently(lambda: self._api.auth_check(self._repo, write=True))
        return str(url)

    def send(self, folder: Path, manifest: Manifest, public: bool, force: bool) -> str:
        if max(record.size for record in manifest.files.values()) > LARGEST_FILE:
            raise ShardprepError(
                "Some parts are over 50 GB, which not every Hub client can download. "
                "Reshard with a smaller --max-part-size."
            )
        url = self.claim_repo(public)
        with self._explaining():
            present, new_branch = self._open_branch()
            card = model_card(manifest, self._repo, self._branch).encode()
            sizes = {name: record.size for name, record in manifest.files.items()}
            small = {
                name: (folder / name).read_bytes() for name in [*manifest.small_files, MANIFEST]
            }

            def is_ours(name: str) -> bool:
                if name in small or name == CARD:
                    return _same_contents(present[name], small.get(name, card))
                return present[name].size == sizes.get(name)

            pushed_before = MANIFEST in present and is_ours(MANIFEST)
            if (
                pushed_before
                and all(name in present and is_ours(name) for name in sizes)
                and not force
            ):
                say(f"{self._repo} already holds these shards.")
            else:
                foreign = [name for name in present if not is_ours(name)]
                if foreign and not (force or new_branch):
                    raise ShardprepError(
                        f"{self._repo} already holds something else ({some_of(foreign)}). Push to "
                        "another repo or --branch, or replace it with `shardprep push --force`."
                    )
                if stale := sorted({*foreign, *({MANIFEST} & present.keys())}):
                    self._commit("Remove the earlier files", [*map(CommitOperationDelete, stale)])
                self._send_files(folder, sizes)
                last = {CARD: card, MANIFEST: small[MANIFEST]}
                self._commit(
                    "Add the manifest", [CommitOperationAdd(*file) for file in last.items()]
                )
        return f"{url}/tree/{self._branch}" if self._branch else url

    def _open_branch(self) -> tuple[dict[str, RepoFile], bool]:
        """Its files, and whether it is new: then they are only a copy of main's."""
        try:
            return self._files(), False
        except errors.RevisionNotFoundError:
            if not (branch := self._branch):
                raise
            patiently(lambda: self._api.create_branch(self._repo, branch=branch, exist_ok=True))
            return self._files(), True

    def _files(self) -> dict[str, RepoFile]:
        tree = patiently(
            lambda: list(
                self._api.list_repo_tree(self._repo, recursive=True, revision=self._branch)
            )
        )
        return {f.path: f for f in tree if isinstance(f, RepoFile) and f.path != ".gitattributes"}

    def _send_files(self, folder: Path, sizes: dict[str, int]) -> None:
        try:
            patiently(
                lambda: self._api.upload_folder(
                    repo_id=self._repo,
                    folder_path=folder,
                    revision=self._branch,
                    allow_patterns=[glob.escape(name) for name in sizes],
                    commit_message="Add the shards",
                )
            )
        except RuntimeError as error:  # how the client reports one file's failure
            raise ShardprepError(
                f"The upload broke off ({error!s:.200}). Run the same command again to resume."
            ) from None
        arrived = {name: file.size for name, file in self._files().items()}
        if missing := [name for name, size in sizes.items() if arrived.get(name) != size]:
            raise ShardprepError(f"The Hub did not keep {some_of(missing)}. Push again.")

    def _commit(
        self, message: str, changes: list[CommitOperationAdd | CommitOperationDelete]
    ) -> None:
        self._api.create_commit(self._repo, changes, commit_message=message, revision=self._branch)

    def _explaining(self) -> AbstractContextManager[None]:
        return explaining_hub_errors(self._repo, self._branch, writing=True)


def _same_contents(file: RepoFile, data: bytes) -> bool:
    if file.lfs:
        return bool(file.lfs.sha256 == hashlib.sha256(data).hexdigest())
    git_blob = b"blob %d\0%b" % (len(data), data)
    return bool(file.blob_id == hashlib.sha1(git_blob, usedforsecurity=False).hexdigest())
