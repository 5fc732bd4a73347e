"""`shardprep push`."""

from shardprep.base.errors import ShardprepError, explaining_os_errors
from shardprep.commands.verify import verify
from shardprep.publish.upload import Upload
from shardprep.shards.parsing import read_manifest
from shardprep.storage.addresses import StrPath, local_path
from shardprep.storage.local.folder import Folder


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
    path = local_path(shards)
    if not path.is_dir():
        raise ShardprepError(
            f"{shards} is not a folder. Give the one that `shardprep split` wrote."
        )
    upload = Upload(repo, branch)
    verify(path)
    return upload.send(path, read_manifest(Folder(path)), public, force)
