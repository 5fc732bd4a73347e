"""A compressed part holds an ordinary part's pieces, each coded alone, as docs/format.md says.

All hashes are of the ordinary part, so they prove the decompression as well as the file.
"""

import json
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from contextlib import ExitStack
from itertools import accumulate, pairwise

import numpy as np
import zstandard

from shardprep.base.checksums import DIGEST_BYTES, HASH_BYTES
from shardprep.base.dtypes import WIDTH, Array
from shardprep.base.errors import ShardprepError
from shardprep.geometry.plan import Plan
from shardprep.layouts.deepspeed import DEFAULT
from shardprep.layouts.layout import PartFile, digest_name
from shardprep.storage.files import Cursor, File, damaged

HEADER_BYTES = 512  # fixed, since the header is written last
_LEAST_GAIN = 0.05
_WINDOW_LOG = 17  # one block
# Weights have skewed bytes and no repeats, so this looks for as few matches as zstd allows.
_ENTROPY_ONLY = zstandard.ZstdCompressionParameters(
    compression_level=1,
    strategy=zstandard.STRATEGY_FAST,
    window_log=_WINDOW_LOG,
    hash_log=6,
    min_match=7,
)


class _Coder(threading.local):
    """Each thread reuses its memory: faulting in new pages would take longer than the coding."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_ENTROPY_ONLY)
        self.decompressor = zstandard.ZstdDecompressor(max_window_size=2**_WINDOW_LOG)
        self._scratch: Array = np.empty(0, np.uint8)

    def scratch(self, size: int) -> Array:
        if len(self._scratch) < size:
            self._scratch = np.empty(size, np.uint8)
        return self._scratch[:size]


_coder = _Coder()


def compress(piece: Array, width: int) -> Array:
    """A frame of every element's first byte, one of its second, and so on. Or the piece itself.

    The result lasts until this thread's next call.
    """
    elements, most = piece.view(f"<u{width}"), int((1 - _LEAST_GAIN) * len(piece))
    scratch, end = _coder.scratch(len(elements) + most + 1), 0
    plane, frames = scratch[: len(elements)], scratch[len(elements) :]
    for byte in range(width):
        np.right_shift(elements, 8 * byte, out=plane, casting="unsafe")
        end += _coder.compressor.stream_reader(plane.data, len(plane)).readinto(frames[end:].data)
        if end > most:
            return piece
    return frames[:end]


def _decompress(frames: Array, piece: Array, width: int) -> None:
    """The frames may lie inside the piece."""
    planes = _coder.scratch(len(piece) + 1)  # a byte to spare shows frames that go on
    reader = _coder.decompressor.stream_reader(frames.data, read_across_frames=True)
    if reader.readinto(planes.data) != len(piece):
        raise zstandard.ZstdError("it has another size")
    *lower, joined = planes[:-1].reshape(width, -1)
    elements = piece.view(f"<u{width}")
    if not lower:
        np.copyto(elements, joined)
    for plane in reversed(lower):  # four times as fast as a strided copy
        np.left_shift(joined, 8, out=elements, dtype=elements.dtype)
        joined = np.bitwise_or(elements, plane, out=elements)


def pieces_in(plan: Plan, part: PartFile) -> list[tuple[int, int]]:
    """The size of each, and of its elements, in the file's order."""
    return [
        (stop - start, WIDTH[plan.entries[entry].dtype])
        for entry in part.offsets
        for start, stop in pairwise(plan.piece_bounds(part.rank, entry))
    ]


def header_of(part: PartFile, data_bytes: int) -> bytes:
    table, number = _table_bytes(part), f"{part.index:05}"
    sizes = {f"pieces.{number}": data_bytes, f"sizes.{number}": table, f"hashes.{number}": table}
    sizes[digest_name(part.index)] = DIGEST_BYTES
    lines = {
        DEFAULT.prefix + name: {"dtype": "U8", "shape": [size], "data_offsets": [end - size, end]}
        for (name, size), end in zip(sizes.items(), accumulate(sizes.values()), strict=True)
    }
    text = json.dumps({"__metadata__": {"format": "pt"}} | lines, separators=(",", ":"))
    return (HEADER_BYTES - 8).to_bytes(8, "little") + text.encode().ljust(HEADER_BYTES - 8)


def _table_bytes(part: PartFile) -> int:
    """A size takes as many as a hash."""
    return part.size - part.data_end - DIGEST_BYTES


class Decompressed(File):
    """Reads as the ordinary part would. Its data is read in whole pieces.

    A piece that does not decompress is an error. Whoever proves pieces later may have it given to
    `on_damage` instead, and reads zeros meanwhile.
    """

    def __init__(
        self,
        stored: File,
        plan: Plan,
        part: PartFile,
        on_damage: Callable[[ShardprepError], None] | None = None,
    ) -> None:
        super().__init__(stored.name, part.size)
        self._stored, self._part, self._on_damage = stored, part, on_damage
        table = _table_bytes(part)
        data_bytes = stored.size - HEADER_BYTES - 2 * table - DIGEST_BYTES
        if data_bytes < 0 or stored.read(0, HEADER_BYTES) != header_of(part, data_bytes):
            raise damaged(self.name, "its header is not the one that the manifest describes")
        tables = stored.read(HEADER_BYTES + data_bytes, 2 * table + DIGEST_BYTES)
        stored_sizes = np.frombuffer(tables, "<u8", table // HASH_BYTES).tolist()
        self._pieces, self._ending = pieces_in(plan, part), tables[table:]
        sizes = [size for size, _ in self._pieces]
        if sum(stored_sizes) != data_bytes or any(map(int.__gt__, stored_sizes, sizes)):
            raise damaged(self.name, "its table of sizes does not fit its pieces")
        self._starts = list(accumulate(sizes, initial=len(part.header)))
        self._stored_starts = list(accumulate(stored_sizes, initial=HEADER_BYTES))

    def read(self, start: int, count: int) -> bytes:
        if start >= self._part.data_end:
            return self._ending[start - self._part.data_end :][:count]
        return super().read(start, count) if start else self._part.header[:count]

    def gather(self, start: int, stop: int) -> None:
        self._stored.gather(*self._stored_range(start, stop))

    def read_once(self) -> None:
        self._stored.read_once()

    def read_ahead(self) -> None:
        self._stored.read_ahead()

    def read_exactly(self) -> None:
        self._stored.read_exactly()

    def _open(self, start: int, stop: int) -> Cursor:
        return _PieceCursor(self, start, stop)

    def _stored_range(self, start: int, stop: int) -> tuple[int, int]:
        first, last = bisect_right(self._starts, start) - 1, bisect_left(self._starts, stop)
        return self._stored_starts[first], self._stored_starts[last]

    def _fill(self, cursor: Cursor, offset: int, buffer: Array) -> None:
        """With one read, into the buffer's end: no piece grows over the frames that follow it."""
        starts, stored_starts = self._starts, self._stored_starts
        first, last = bisect_left(starts, offset), bisect_left(starts, offset + len(buffer))
        assert (starts[first], starts[last]) == (offset, offset + len(buffer))
        frames = buffer[len(buffer) - (stored_starts[last] - stored_starts[first]) :]
        cursor.read_at(stored_starts[first], frames.data)
        for index in range(first, last):
            if len(frames) == len(buffer):  # the rest are stored as they are, and in their places
                return
            size, width = self._pieces[index]
            stored_size = stored_starts[index + 1] - stored_starts[index]
            if stored_size == size:
                buffer[:size] = frames[:size]
            else:
                try:
                    _decompress(frames[:stored_size], buffer[:size], width)
                except zstandard.ZstdError:
                    error = damaged(self.name, "a piece of its data does not decompress")
                    if self._on_damage is None:
                        raise error from None
                    self._on_damage(error)
                    buffer[:size] = 0
            buffer, frames = buffer[size:], frames[stored_size:]


class _PieceCursor(Cursor):
    def __init__(self, file: Decompressed, start: int, stop: int) -> None:
        super().__init__(start, stop)
        self._file, self._stack = file, ExitStack()
        stored = file._stored.cursor(*file._stored_range(start, stop))
        self._stored = self._stack.enter_context(stored)

    def read_at(self, offset: int, buffer: memoryview) -> None:
        self.position = offset + len(buffer)
        if buffer:
            self._file._fill(self._stored, offset, np.frombuffer(buffer, np.uint8))

    def close(self) -> None:
        self._stack.close()
