"""Brings a rank's files into the page cache. It checks nothing, and nothing relies on it."""

import os
import sys
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from shardprep.base import limits
from shardprep.base.errors import ShardprepError
from shardprep.base.file_names import MANIFEST
from shardprep.base.launch import find_launch, local_rank, local_size
from shardprep.base.workers import thread_count
from shardprep.checkpoints.checkpoint import read_config, weight_files
from shardprep.layouts.layout import RANK_FILE
from shardprep.loader.memory import free_on_host
from shardprep.storage.addresses import StrPath
from shardprep.storage.local import page_cache
from shardprep.storage.local.folder import Folder

SPAN_BYTES = 2**26


class _Head(msgspec.Struct):
    tp: int
    carried_parts: int = 0
    files: dict[str, msgspec.Raw] = {}


def likely_files(
    address: StrPath, tp: int | None = None, every_rank: bool = False
) -> tuple[list[Path], bool]:
    """Before the ranks have met: a local folder's, and whether all ranks read the same ones."""
    with suppress(OSError, ValueError, KeyError, RecursionError, ZeroDivisionError, ShardprepError):
        manifest, names = Path(address, MANIFEST), list[str]()
        if manifest.is_file() and manifest.stat().st_size <= limits.JSON_BYTES:
            head = msgspec.json.decode(manifest.read_bytes(), type=_Head)
            for rank in _likely_ranks(head.tp, 1 if every_rank else tp or head.tp):
                own = Path(RANK_FILE.format(rank=rank, part=0)).parent
                parts = sorted(name for name in map(Path, head.files) if name.parent == own)
                names += map(str, parts[: len(parts) - head.carried_parts])
        elif Path(address).exists():
            folder = Folder(Path(address))
            names, address = weight_files(folder, read_config(folder)), folder.path
        paths = (Path(address, name).absolute() for name in names)
        return [path for path in paths if path.is_file()], not manifest.is_file()
    return [], False


def _likely_ranks(stored: int, tp: int) -> range:
    """The stored ranks whose shares overlap that of the rank which the launcher names."""
    launch = find_launch()
    rank = int(os.environ.get("RANK") or (launch.rank if launch else 0)) % tp
    return range(rank * stored // tp, min(-(-(rank + 1) * stored // tp), limits.RANKS))


class ReadAhead:
    """A host's ranks together take half of its free memory at most, so as to evict none of it."""

    def __init__(self, ranks_on_host: int | None = None) -> None:
        self._ranks_on_host = ranks_on_host  # if no launcher's variables say it
        self._paths: list[Path] = []
        self._spans: deque[tuple[Path, int, int]] = deque()
        self.threads: list[threading.Thread] = []

    def start(self, paths: Iterable[Path], shared: bool = False) -> None:
        """In place of any others. A host's ranks take turns at the spans of `shared` files."""
        paths = list(paths)
        if paths == self._paths or sys.platform != "linux":
            return
        self.close()
        self._paths = paths
        with suppress(OSError, RuntimeError):  # a file has gone, or no thread is to be had
            ranks = self._ranks_on_host or local_size()
            room, spans = free_on_host() // 2 // (1 if shared else ranks), []
            for path in paths:
                size = min(path.stat().st_size, room)
                room -= size
                starts = range(0, size, SPAN_BYTES)
                spans += [(path, at, min(size, at + SPAN_BYTES)) for at in starts]
            self._spans += spans[local_rank() :: ranks] if shared else spans
            for _ in range(min(thread_count(), len(self._spans))):
                thread = threading.Thread(target=self._work, daemon=True)
                thread.start()
                self.threads.append(thread)

    def close(self) -> None:
        self._spans.clear()

    def stop(self) -> None:
        """Also waits for the threads, each of which ends its span."""
        self.close()
        for thread in self.threads:
            thread.join()

    def _work(self) -> None:
        with suppress(IndexError, OSError), open(os.devnull, "wb", buffering=0) as nowhere:
            while True:
                path, start, stop = self._spans.popleft()
                with path.open("rb", buffering=0) as file:
                    _read(file.fileno(), nowhere.fileno(), start, stop)


def _read(source: int, nowhere: int, start: int, stop: int) -> None:
    """In one call that copies nothing, since each return takes the GIL from the imports."""
    if not page_cache.is_cached(source, (start + stop) // 2):
        page_cache.read_ahead(source)
        os.sendfile(nowhere, source, start, stop - start)
