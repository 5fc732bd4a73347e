"""The records of unfinished work: a claim on the folder, and a journal for each part.

A part's journal is the claim's hash, then batches of blocks that are safely stored. A batch is a
count of rows, that many rows of `[block number, a hash for each rank]`, and a hash of those rows,
all as 64-bit integers. A torn batch is ignored, with everything after it. A part that is written
whole has its receipt under the same name instead.
"""

import io
from contextlib import suppress

import msgspec
import numpy as np

from shardprep.base import limits
from shardprep.base.checksums import block_hash, file_checksum
from shardprep.base.errors import ShardprepError
from shardprep.base.file_names import JOURNAL
from shardprep.base.json_files import parse_object
from shardprep.base.version import VERSION
from shardprep.storage.destination import Destination, Editable
from shardprep.storage.location import Unavailable, is_inside
from shardprep.write.cutting import Hashes


class Claim(msgspec.Struct, frozen=True):
    """What shardprep is writing in a folder."""

    recipe: str  # empty while the files are being removed
    files: list[str]
    stamp: str  # of the source, when the work began
    release: str

    @classmethod
    def to_remove(cls, files: list[str]) -> "Claim":
        """Keeps the list of shardprep's files while no manifest has it."""
        return cls("", files, "", VERSION)

    def to_bytes(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"

    def checksum(self) -> str:
        return file_checksum(self.to_bytes())


def read_record(destination: Destination, name: str) -> bytes:
    """Empty if it is missing or unreadable, which an outage of the store does not prove."""
    try:
        return destination.read(name, limits.JSON_BYTES) if destination.has(name) else b""
    except Unavailable:
        raise
    except ShardprepError:
        return b""


def read_claim(destination: Destination) -> Claim | None:
    """None if there is none, or it is damaged."""
    line = read_record(destination, JOURNAL).partition(b"\n")[0]
    with suppress(ShardprepError, msgspec.ValidationError):
        claim = msgspec.convert(parse_object(line, JOURNAL), Claim)
        return claim if all(map(is_inside, claim.files)) else None
    return None


def require_claim(destination: Destination, claim: Claim) -> None:
    """Where there are no locks, the last writer to claim a folder has it, and the others stop."""
    if read_record(destination, JOURNAL) != claim.to_bytes():
        raise taken_over(destination)


def taken_over(destination: Destination) -> ShardprepError:
    return ShardprepError(
        f"Another shardprep has taken {destination.label} over. Wait for it to finish, or "
        "choose another --output."
    )


def journal_name(part: int) -> str:
    return f"{JOURNAL}.{part:05}"


class PartJournal:
    def __init__(self, destination: Editable, claim: Claim, part: int, hashes: Hashes) -> None:
        self._destination, self._name, self._hashes = destination, journal_name(part), hashes
        self._heading = claim.checksum().encode()

    def replay(self) -> None:
        hashes, columns = self._hashes, 1 + self._hashes.table.shape[1]
        file = io.BytesIO(read_record(self._destination, self._name))
        if file.read(len(self._heading)) != self._heading:
            return
        while 0 < (count := int.from_bytes(file.read(8), "little")) <= len(hashes.done):
            data = file.read(8 * count * columns)
            if file.read(8) != block_hash(data).to_bytes(8, "little"):
                break
            rows = np.frombuffer(data, "<u8").reshape(count, columns)
            hashes.table[rows[:, 0]] = rows[:, 1:]
            hashes.done[rows[:, 0]] = True

    def begin(self) -> None:
        """Afresh, with the blocks that are done."""
        done = np.flatnonzero(self._hashes.done).tolist()
        self._destination.put(self._name, self._heading + (self._batch(done) if done else b""))

    def append(self, blocks: list[int]) -> None:
        self._destination.append(self._name, self._batch(blocks))

    def _batch(self, blocks: list[int]) -> bytes:
        data = np.column_stack([np.array(blocks, "<u8"), self._hashes.table[blocks]]).tobytes()
        return len(blocks).to_bytes(8, "little") + data + block_hash(data).to_bytes(8, "little")
