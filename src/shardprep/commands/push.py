"""`shardprep push`."""

from shardprep.base.errors import ShardprepError, explaining_os_errors
from shardprep.base.file_names import MANIFEST
from shardprep.commands.verify import verify
from shardprep.publish.upload import Upload
from shardprep.shards.parsing import read_manifest
from shardprep.storage.addresses import StrPath
from shardprep.storage.opening import is_own_folder, open_location


@explaining_os_errors()
def push(
    shards: StrPath,
    repo: str,
    *,
    public: bool = False,
    branch: str | None = None,
    force: bool = False,
) -> str:
    """Verify a shard folder, upload it to the Hub, and return its URL. Run again, it resumes.

    A new repo is private unless `public`. `force` replaces whatever else the branch holds.
    """
    if not is_own_folder(shards):
        raise ShardprepError(
            f"{shards} is not a folder. Give the one that `shardprep split` wrote."
        )
    upload, folder = Upload(repo, branch), open_location(shards, (MANIFEST,))
    verify(shards)
    return upload.send(folder, read_manifest(folder), public, force)
