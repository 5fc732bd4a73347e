"""Chunks that were written through torch's `ZStandard` extension.

A zip is read from its end and a zstd frame from its start, so each goes through an unnamed file.
"""

import os
import tempfile
import weakref
from collections.abc import Sequence
from functools import lru_cache
from math import prod

import zstandard

from shardprep.base.dtypes import WIDTH
from shardprep.checkpoints.training.chunks import ChunkReader
from shardprep.checkpoints.training.dcp.archives import ArchiveReader, FileSlice, not_there
from shardprep.geometry.cuts import Shape
from shardprep.storage.files import Cursor, File, damaged
from shardprep.storage.stream import as_stream
from shardprep.tensors.tensor import Tensor
from shardprep.tensors.transposed import SPILL_FOLDER

ZSTD = "stream.zstd/1"
_ARCHIVE_BYTES = 2**20  # beside the values
_KEPT = 16  # chunks, since a view such as one expert's rows opens its chunk anew


class CompressedReader(ChunkReader):
    def __init__(self, files: Sequence[File]) -> None:
        super().__init__(files)
        self._unpacked = lru_cache(_KEPT)(self._unpack)

    def chunk(self, name: str, dtype: str, shape: Shape, place: Sequence[int]) -> Tensor:
        return self._unpacked(name, dtype, shape, *place)

    def _unpack(
        self, name: str, dtype: str, shape: Shape, number: int, start: int, size: int
    ) -> Tensor:
        file, most = self.files[number], prod(shape) * WIDTH[dtype] + _ARCHIVE_BYTES
        spill = _Spill(file.name)
        try:
            with as_stream(FileSlice(file, start, size)) as packed:
                reader = zstandard.ZstdDecompressor().stream_reader(packed)
                while data := reader.read(2**20):
                    if spill.append(data) > most:
                        raise not_there(file, name)
        except zstandard.ZstdError:
            raise damaged(file.name, f"its chunk of {name:.200} does not decompress") from None
        chunk = ArchiveReader([spill]).chunk(name, dtype, shape, (0, 0, spill.size))
        for member in list(spill.members.values()):  # now, since only the source's are checked last
            member.check()
        return chunk


class _Spill(File):
    def __init__(self, name: str) -> None:
        super().__init__(name, 0)
        self.stream = tempfile.TemporaryFile(dir=SPILL_FOLDER.get())  # noqa: SIM115
        weakref.finalize(self, self.stream.close)

    def append(self, data: bytes) -> int:
        self.size += self.stream.write(data)
        self.stream.flush()
        return self.size

    def _open(self, start: int, stop: int) -> Cursor:
        return _SpillCursor(self, start, stop)


class _SpillCursor(Cursor):
    def __init__(self, spill: _Spill, start: int, stop: int) -> None:
        super().__init__(start, stop)
        self._spill = spill

    def read_at(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = os.pread(self._spill.stream.fileno(), len(buffer), offset)

    def close(self) -> None:
        pass
