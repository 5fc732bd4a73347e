"""The record of an unfinished job: a JSON line, then batches of blocks that are safely on disk.

A batch is a count of rows, that many rows of `[block number, a hash for each rank]`, and a hash
of those rows, all as 64-bit integers. A torn batch is ignored, with everything after it.
"""

import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardprep.base import limits
from shardprep.base.checksums import block_hash
from shardprep.base.version import VERSION
from shardprep.shards.manifest import JOURNAL
from shardprep.storage.local.durable import write_atomically
from shardprep.storage.location import is_inside
from shardprep.write.stream import Hashes


class Claim(NamedTuple):
    """What shardprep wrote in a folder, or is writing."""

    recipe: str
    files: list[str]
    stamp: str = ""  # of the source, when the work began
    release: str = VERSION


class Journal:
    def __init__(self, folder: Path) -> None:
        self.path = folder / JOURNAL

    def begin(self, claim: Claim) -> None:
        write_atomically(self.path.parent, JOURNAL, json.dumps(claim._asdict()).encode() + b"\n")

    def claim(self) -> Claim | None:
        try:
            with self.path.open("rb") as file:
                fields = json.loads(file.readline(limits.JSON_BYTES))
        except (FileNotFoundError, ValueError, RecursionError):
            return None
        match fields:
            case {"recipe": str(recipe), "files": list(files)} if all(map(is_inside, files)):
                return Claim(recipe, files, str(fields.get("stamp")), str(fields.get("release")))
        return None

    def replay(self, hashes: Hashes) -> None:
        columns = 1 + hashes.table.shape[1]
        with self.path.open("r+b") as file:
            end = len(file.readline())
            while 0 < (count := int.from_bytes(file.read(8), "little")) <= len(hashes.done):
                data = file.read(8 * count * columns)
                if file.read(8) != block_hash(data).to_bytes(8, "little"):
                    break
                rows = np.frombuffer(data, "<u8").reshape(count, columns)
                hashes.table[rows[:, 0]] = rows[:, 1:]
                hashes.done[rows[:, 0]] = True
                end = file.tell()
            file.truncate(end)

    def append(self, blocks: list[int], hashes: Hashes) -> None:
        data = np.column_stack([np.array(blocks, "<u8"), hashes.table[blocks]]).tobytes()
        with self.path.open("ab") as file:
            file.write(len(blocks).to_bytes(8, "little") + data)
            file.write(block_hash(data).to_bytes(8, "little"))
            file.flush()
            os.fsync(file.fileno())
