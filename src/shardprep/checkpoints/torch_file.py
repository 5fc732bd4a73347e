"""Locates the tensors in a PyTorch `.bin` file, zip or legacy, without torch."""

import io
import struct
import zipfile
from collections.abc import Callable
from functools import cache
from math import prod
from typing import IO, Any, cast

from shardprep.base import limits
from shardprep.base.dtypes import WIDTH
from shardprep.base.errors import ShardprepError, some_of
from shardprep.checkpoints.torch_pickle import PickleReader, SavedTensor, Storage
from shardprep.geometry.cuts import Shape
from shardprep.storage.files import Extent, File, damaged, too_large, truncated
from shardprep.tensors.stored import Stored, Strided
from shardprep.tensors.tensor import Tensor
from shardprep.tensors.transposed import Transposed

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, then the lengths of name and extra field
_LONGEST_PADDING = 128  # torch aligns members to 64 bytes through the extra field

# A storage's bytes: a function that finds their start, and a range that surely covers them.
Located = tuple[Callable[[], int], Extent]


class _Window(io.RawIOBase):
    """A seekable view for zipfile and pickletools, which would read any length a file claims."""

    def __init__(self, file: File, what: str, limit: int) -> None:
        self._file, self._what, self._limit = file, what, limit
        self._position = self._total = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._file.size - self._position)
        size = left if size < 0 else min(size, left)
        self._total += size
        if self._total > self._limit:
            raise too_large(self._file.name, f"its {self._what}'s size", self._limit)
        self._position += size
        return self._file.read(self._position - size, size) if size else b""

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class _PickleStream(io.BufferedReader):
    def read(self, size: int | None = -1) -> bytes:
        return super().read(min(size or 0, limits.PICKLE_BYTES + 1))


def read_torch_zip(file: File) -> dict[str, Tensor]:
    try:
        window = cast(IO[bytes], _Window(file, "zip directory", limits.HEADER_BYTES))
        members = {i.filename.partition("/")[2]: i for i in zipfile.ZipFile(window).infolist()}
    except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error):
        raise damaged(file.name, "it is truncated, or its zip directory is unreadable") from None

    def locate(name: str, size: int | None = None) -> Located:
        member = members.get(name)
        if member is None or member.header_offset < 0 or size not in (None, member.file_size):
            raise damaged(file.name, f"its member {name:.100} is missing or has the wrong size")
        if member.compress_type != zipfile.ZIP_STORED:
            raise ShardprepError(
                f"{file.name} was zipped again with compression, so it can't be streamed. "
                "Use the original, or load it with torch.load and save it again."
            )
        return _locate_member(file, member)

    def content(name: str) -> bytes:
        start, _ = locate(name)
        if members[name].file_size > limits.PICKLE_BYTES:
            raise too_large(file.name, "its pickle's size", limits.PICKLE_BYTES)
        return file.read(start(), members[name].file_size)

    if "byteorder" in members and content("byteorder") != b"little":
        raise _big_endian(file)
    reader = PickleReader(io.BytesIO(content("data.pkl")), file.name)
    state = reader.load()
    places = {key: locate(f"data/{key}", _size(s)) for key, s in reader.storages.items()}
    return _tensors(file, state, places)


def _locate_member(file: File, member: zipfile.ZipInfo) -> Located:
    end = member.header_offset + _LOCAL_HEADER.size + member.file_size
    if end > file.size:
        raise truncated(file.name)

    # Read on first use, so that over HTTP the header arrives in the same range as the data.
    @cache
    def start() -> int:
        header = file.read(member.header_offset, _LOCAL_HEADER.size)
        signature, name, extra = _LOCAL_HEADER.unpack(header)
        if signature != b"PK\x03\x04":
            raise damaged(file.name, f"its member {member.filename:.100} has no header")
        return int(member.header_offset + _LOCAL_HEADER.size + name + extra)

    slack = len(member.filename.encode()) + _LONGEST_PADDING
    return start, Extent(file, member.header_offset, end + slack)


def read_torch_legacy(file: File) -> dict[str, Tensor]:
    """Five pickles, then each storage as an element count and its bytes."""
    stream = _PickleStream(_Window(file, "pickle", limits.PICKLE_BYTES), 2**15)
    reader = PickleReader(stream, file.name)
    if reader.load() != _LEGACY_MAGIC:
        raise damaged(file.name, "it is a pickle, but not one that torch.save wrote")
    _, system, state, keys = (reader.load() for _ in range(4))
    if isinstance(system, dict) and system.get("little_endian") is False:
        raise _big_endian(file)
    listed = isinstance(keys, list) and all(isinstance(key, str) for key in keys)
    if not listed or sorted(keys) != sorted(reader.storages):
        raise damaged(file.name, "its list of storages does not match its tensors")
    places: dict[str, Located] = {}
    end = stream.tell()
    for key in keys:
        start, end = end + 8, end + 8 + _size(reader.storages[key])
        places[key] = start.__int__, Extent(file, start, end)
    if end > file.size:
        raise truncated(file.name)
    return _tensors(file, state, places)


def _size(storage: Storage) -> int:
    return storage.count * WIDTH[storage.dtype]


def _tensors(file: File, state: Any, places: dict[str, Located]) -> dict[str, Tensor]:
    if not isinstance(state, dict):
        raise damaged(file.name, "it does not hold a state dict")
    if others := [name for name, value in state.items() if not isinstance(value, SavedTensor)]:
        raise ShardprepError(
            f"{file.name} is a training checkpoint, not a plain state dict: it holds "
            f"{some_of(others)}. Load it into the model and call save_pretrained first."
        )
    tensors = {}
    for name, saved in state.items():
        count = _size(saved.storage) // WIDTH[saved.dtype]
        last = sum((n - 1) * step for n, step in zip(saved.shape, saved.strides, strict=True))
        elements = prod(saved.shape)
        if elements and (saved.offset + last >= count or elements > max(count, 2**24)):
            raise damaged(file.name, f"{name:.200} reaches outside its storage")
        start, extent = places[saved.storage.key]
        storage = Stored(saved.dtype, (count,), file, 0, start, extent)
        tensors[name] = _view(storage, saved.offset if elements else 0, saved.shape, saved.strides)
    return tensors


def _view(storage: Stored, offset: int, shape: Shape, strides: Shape) -> Tensor:
    if 0 in shape or all(n == 1 or strides[i] == prod(shape[i + 1 :]) for i, n in enumerate(shape)):
        return storage.part(offset, shape)
    if len(shape) > 1 and strides[-2] == 1 and strides[-1] > 1:
        shape, strides = ((*sizes[:-2], sizes[-1], sizes[-2]) for sizes in (shape, strides))
        return Transposed(_view(storage, offset, shape, strides))
    # The stride of an axis of length one is arbitrary, and could overflow numpy's integers.
    strides = tuple(stride * (n > 1) for n, stride in zip(shape, strides, strict=True))
    return Strided(storage, offset, shape, strides)


def _big_endian(file: File) -> ShardprepError:
    return ShardprepError(
        f"{file.name} was saved on a big-endian machine. Save it there as safetensors."
    )
