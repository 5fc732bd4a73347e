"""The files of a Hub repo, with their sizes and hashes."""

import hashlib
from urllib.parse import quote

from huggingface_hub import constants
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from shardprep.base.json_files import is_count
from shardprep.storage.files import File
from shardprep.storage.stream import as_stream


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
