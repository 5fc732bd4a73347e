"""A tensor with its last two axes swapped, in one reading and constant memory."""

import io
import tempfile
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import IO

import numpy as np

from shardprep.base.dtypes import NUMPY, WIDTH, Array, as_bits, raw_bytes
from shardprep.tensors.tensor import RowReader, Tensor

# The output folder when there is one: the system's temporary folder may be held in memory.
SPILL_FOLDER: ContextVar[Path | None] = ContextVar("spill_folder", default=None)

_BAND_BYTES = 2**22
_STRIP_ROWS = 8  # numpy transposes several times faster in strips that stay in the cache


class Transposed(Tensor):
    """Each matrix is transposed band by band into an unnamed file, then read across the bands."""

    def __init__(self, source: Tensor) -> None:
        *outer, rows, columns = source.shape
        super().__init__(source.dtype, (*outer, columns, rows), source.extent)
        self._source = source
        self._per_word = 8 // WIDTH[self.dtype]

    def blocks(self, first: int = 0) -> Iterator[Array]:
        if first * self.step >= self.rows or not self.width:
            return
        per_matrix, row_bytes = self._source.width, self._source.width * WIDTH[self.dtype]
        band = self._in_whole_words(min(self.width, max(1, _BAND_BYTES // row_bytes)))
        reader = RowReader(self._source, first * self.step // per_matrix * self.width)
        small = self.width * row_bytes <= _BAND_BYTES
        with io.BytesIO() if small else tempfile.TemporaryFile(dir=SPILL_FOLDER.get()) as spill:
            spilled = -1
            for row, block in self.buffers(first):
                left = block
                while len(left):
                    matrix, start = divmod(row, per_matrix)
                    if matrix != spilled:
                        self._spill(reader, band, spill)
                        spilled = matrix
                    count = min(len(left), per_matrix - start)
                    self._collect(spill, band, start, left[:count])
                    left, row = left[count:], row + count
                yield block

    def _in_whole_words(self, count: int) -> int:
        return count + -count % self._per_word

    def _spill(self, reader: RowReader, band: int, spill: IO[bytes]) -> None:
        """Neighbouring rows are first woven into 8-byte words, which numpy turns faster."""
        source = np.empty((band, self._source.width), NUMPY[self.dtype])
        woven = np.empty((band // self._per_word, self._source.width), np.uint64)
        spill.seek(0)
        for start in range(0, self.width, band):
            rows = source[: self.width - start]
            reader.fill(rows)
            bits = as_bits(source[: self._in_whole_words(len(rows))])
            words = woven[: len(bits) // self._per_word]
            for lane in range(self._per_word):
                words.view(bits.dtype)[:, lane :: self._per_word] = bits[lane :: self._per_word]
            out = bits.reshape(-1).view(np.uint64).reshape(words.shape[::-1])
            for strip in range(0, len(words), _STRIP_ROWS):
                out[:, strip : strip + _STRIP_ROWS] = words[strip : strip + _STRIP_ROWS].T
            spill.write(raw_bytes(out))

    def _collect(self, spill: IO[bytes], band: int, first_row: int, rows: Array) -> None:
        bits = as_bits(rows)
        for start in range(0, self.width, band):
            target = bits[:, start : start + band]
            stored = self._in_whole_words(target.shape[1])  # the last band may be padded
            spill.seek((start * self._source.width + first_row * stored) * bits.itemsize)
            data = np.frombuffer(spill.read(len(bits) * stored * bits.itemsize), bits.dtype)
            target[...] = data.reshape(-1, stored)[:, : target.shape[1]]
