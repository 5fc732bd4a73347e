"""Takes charge of the output folder without ever harming what shardprep did not write."""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from shardprep.errors import ShardprepError, some_of
from shardprep.folder.manifest import JOURNAL, MANIFEST, read_manifest
from shardprep.messages import say
from shardprep.sizes import format_size
from shardprep.source.repository import Folder
from shardprep.write.durable import TEMPORARY, sync, write_atomically
from shardprep.write.journal import Claim, Journal

_CLUTTER = {TEMPORARY, "lost+found", ".DS_Store"}


class Output:
    def __init__(self, folder: Path, claim: Claim) -> None:
        self.folder, self.claim = folder, claim
        self._journal = Journal(folder)

    def is_finished(self) -> bool:
        """Whether this very job has been done here, and all its files are still there."""
        if not (self.folder / MANIFEST).exists():
            return False
        try:
            manifest = read_manifest(Folder(self.folder))
            sizes = [((self.folder / n).stat().st_size, r.size) for n, r in manifest.files.items()]
        except (ShardprepError, FileNotFoundError):
            return False
        if manifest.recipe != self.claim.recipe or any(a != b for a, b in sizes):
            return False
        self._journal.path.unlink(missing_ok=True)
        return True

    def begin(self, sizes: Mapping[str, int], force: bool) -> bool:
        """Make room for files of these sizes. True if an earlier attempt is being resumed."""
        has_manifest = (self.folder / MANIFEST).exists()
        earlier = self._earlier_claim(has_manifest)
        resuming = bool(earlier and earlier.recipe == self.claim.recipe and not has_manifest)
        ours = earlier.files if earlier else []
        self._refuse_to_overwrite(earlier, resuming, force)
        self._check_space(sum(sizes.values()), reclaimed=ours)
        if resuming:
            return True
        if ours:
            self._journal.begin(Claim("", ours))  # keeps the list while the manifest goes
            self.remove([MANIFEST, *ours])
        self._journal.begin(self.claim)
        return False

    def finish(self, last_name: str, data: bytes) -> None:
        """Write the file that marks the folder as whole."""
        write_atomically(self.folder, last_name, data)
        self._journal.path.unlink()
        sync(self.folder)

    def remove(self, names: Iterable[str]) -> None:
        for path in (self.folder / name for name in names):
            # Through a linked subfolder, a name could reach a file somewhere else.
            if path.parent.resolve().is_relative_to(self.folder.resolve()):
                path.unlink(missing_ok=True)
                if path.parent != self.folder:
                    with suppress(OSError):
                        path.parent.rmdir()

    def _earlier_claim(self, has_manifest: bool) -> Claim | None:
        if not has_manifest:
            return self._journal.claim()
        manifest = read_manifest(Folder(self.folder))
        return Claim(manifest.recipe, list(manifest.files))

    def _refuse_to_overwrite(self, earlier: Claim | None, resuming: bool, force: bool) -> None:
        if earlier is None:
            others = sorted(set(os.listdir(self.folder)) - _CLUTTER)
        else:
            new = set(self.claim.files) - set(earlier.files)
            others = sorted(name for name in new if os.path.lexists(self.folder / name))
        if others:
            raise ShardprepError(
                f"{self.folder} holds {some_of(others)}, which shardprep has no record of "
                "writing and will not replace, even with --force. Choose another --output."
            )
        if earlier and earlier.recipe and not (resuming or force):
            if earlier.recipe == self.claim.recipe:
                cause = "these shards, but some files are missing or changed"
            else:
                cause = "shardprep's work for a different or changed source, or other options"
            raise ShardprepError(
                f"{self.folder} holds {cause}. Add --force to replace it, or "
                "choose another --output."
            )

    def _check_space(self, size: int, reclaimed: list[str]) -> None:
        paths = (self.folder / name for name in reclaimed)
        held = sum(512 * path.lstat().st_blocks for path in paths if path.exists())
        free = shutil.disk_usage(self.folder).free
        if size - held > free:
            raise ShardprepError(
                f"{self.folder} needs {format_size(size - held)} more, and its disk has "
                f"{format_size(free)} free. Free some space or choose another --output."
            )


@contextmanager
def locked_output(folder: Path, claim: Claim, sources: Iterable[Path]) -> Iterator[Output]:
    for source in sources:
        if source.resolve().is_relative_to(folder.resolve()):
            raise ShardprepError(
                f"{folder} is, or contains, the source {source}, which shardprep never changes. "
                "Choose another --output."
            )
    if folder.exists() and not folder.is_dir():
        raise ShardprepError(f"{folder} is a file. Give --output a folder.")
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        _lock(descriptor, folder)
        try:
            yield Output(folder, claim)
        except ShardprepError:
            if created and not (folder / JOURNAL).exists():
                with suppress(OSError):
                    folder.rmdir()
            raise
    finally:
        os.close(descriptor)


def _lock(descriptor: int, folder: Path) -> None:
    """The kernel drops the lock when the process ends, however it ends."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ShardprepError(
            f"Another shardprep is writing to {folder}. Wait for it, or choose another --output."
        ) from None
    except OSError:
        say(f"The file system of {folder} has no locks: don't run two commands into it at once.")
