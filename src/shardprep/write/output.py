"""Takes charge of the output folder without ever harming what shardprep did not write."""

import fcntl
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from shardprep.base.checksums import file_checksum
from shardprep.base.errors import ShardprepError, some_of
from shardprep.base.messages import say
from shardprep.base.sizes import format_size
from shardprep.layouts import is_part_name
from shardprep.shards.manifest import JOURNAL, MANIFEST, Manifest, read_manifest
from shardprep.shards.side_files import is_format_1_file
from shardprep.storage.files import LocalFile
from shardprep.storage.local.durable import TEMPORARY, sync, write_atomically
from shardprep.storage.location import Folder
from shardprep.write.journal import Claim, Journal

_CLUTTER = re.compile(rf"\..*|lost\+found|Thumbs\.db|desktop\.ini|{re.escape(TEMPORARY)}")
_OTHER_WORK = "shardprep's work for a different or changed source, or other options"
_WITNESS = "user.shardprep.checked"


class Output:
    def __init__(self, folder: Path, claim: Claim) -> None:
        self.folder, self.claim = folder, claim
        self._journal = Journal(folder)

    def manifest(self) -> Manifest | None:
        """That of the finished shards here, if there are any and it can be read."""
        try:
            return read_manifest(Folder(self.folder))
        except ShardprepError:
            return None

    def is_witnessed(self, manifest: Manifest) -> bool:
        """Whether neither the source nor any file here has been touched since `witness`."""
        try:
            return os.getxattr(self.folder, _WITNESS) == self._state(manifest)
        except (OSError, AttributeError):
            return False

    def witness(self, manifest: Manifest) -> None:
        """Record that the folder is right, which spares the next run from reading everything.

        Beside the files and not in them, so that their bytes depend on the source's alone.
        """
        with suppress(OSError, AttributeError):  # read-only, or no extended attributes
            self._journal.path.unlink(missing_ok=True)
            os.setxattr(self.folder, _WITNESS, self._state(manifest))

    def begin(self, sizes: Mapping[str, int], force: bool) -> bool:
        """Make room for files of these sizes. True if an earlier attempt is being resumed."""
        ours, obstacle = self._earlier_work()
        self._refuse_to_overwrite(ours)
        if obstacle and not force:
            raise self.occupied(obstacle)
        self._check_space(sum(sizes.values()), reclaimed=ours or [])
        if not obstacle and self._journal.claim() == self.claim:
            return True
        if ours:
            self._journal.begin(Claim("", ours))  # keeps the list while the manifest goes
            self.remove([MANIFEST, *ours])
        self._journal.begin(self.claim)
        return False

    def occupied(self, obstacle: str) -> ShardprepError:
        return ShardprepError(
            f"{self.folder} holds {obstacle}. Add --force to replace it, or "
            "choose another --output."
        )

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

    def _state(self, manifest: Manifest) -> bytes:
        stamps = [LocalFile(self.folder / name).stamp() for name in (MANIFEST, *manifest.files)]
        return file_checksum(ascii([self.claim, stamps]).encode()).encode()

    def _earlier_work(self) -> tuple[list[str] | None, str | None]:
        """The files that shardprep wrote here, if any, and why replacing them needs --force."""
        if (self.folder / MANIFEST).exists():
            if manifest := self.manifest():
                return list(manifest.files), _OTHER_WORK
            return self._recognised(), f"shards whose {MANIFEST} is damaged or of a later release"
        if not self._journal.path.exists():
            return None, None
        if (earlier := self._journal.claim()) is None:
            return self._recognised(), f"unfinished work whose {JOURNAL} is damaged"
        if not earlier.recipe:  # it was being cleared
            return earlier.files, None
        if earlier.release != self.claim.release:
            return earlier.files, "the unfinished work of another release of shardprep"
        if earlier.recipe != self.claim.recipe:
            return earlier.files, _OTHER_WORK
        if earlier.stamp != self.claim.stamp:
            say("The source's files were moved or touched since, so the unfinished work is redone.")
        return earlier.files, None

    def _recognised(self) -> list[str]:
        """With no list to go by: every file that has a name of the kind that shardprep writes."""
        names = (p.relative_to(self.folder).as_posix() for p in self.folder.rglob("*"))
        return [n for n in names if n in self.claim.files or is_part_name(n) or is_format_1_file(n)]

    def _refuse_to_overwrite(self, ours: list[str] | None) -> None:
        if ours is None:
            others = sorted(n for n in os.listdir(self.folder) if not _CLUTTER.fullmatch(n))
        else:
            new = set(self.claim.files) - set(ours)
            others = sorted(name for name in new if os.path.lexists(self.folder / name))
        if others:
            raise ShardprepError(
                f"{self.folder} holds {some_of(others)}, which shardprep has no record of "
                "writing and will not replace, even with --force. Choose another --output."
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
