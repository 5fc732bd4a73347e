"""Checks of single files against the manifest."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import xxhash

from shardprep.base.checksums import DIGEST_BYTES, block_hash
from shardprep.base.dtypes import Array
from shardprep.base.errors import ShardprepError
from shardprep.layouts.layout import PartFile
from shardprep.shards.compression import Decompressed
from shardprep.shards.manifest import FileRecord, Manifest
from shardprep.shards.side_files import (
    EDITABLE,
    has_tokenizer,
    is_processor_file,
    is_tokenizer_file,
)
from shardprep.storage.files import File, damaged
from shardprep.storage.local.file import LocalFile
from shardprep.storage.location import Location, Unavailable

T = TypeVar("T")


class MissingFile(ShardprepError):
    """One that the manifest lists."""


def check_size(location: Location, name: str, size: int) -> File:
    if not location.has(name):
        raise MissingFile(f"{location.label}/{name} is missing. Copy or download it again.")
    file = location.file(name)
    if file.size != size:
        raise ShardprepError(
            f"{file.name} has {file.size:,} bytes instead of {size:,}: it is truncated, changed, "
            "or from another rank or split. Copy or download it again."
        )
    return file


def record_of(path: Path) -> FileRecord:
    return _record_of(LocalFile(path))


def _record_of(file: File) -> FileRecord:
    checksum, buffer = xxhash.xxh3_128(), memoryview(bytearray(min(file.size, 2**22)))
    with file.cursor(0, file.size) as cursor:
        for start in range(0, file.size, 2**22):
            cursor.read_at(start, data := buffer[: file.size - start])
            checksum.update(data)
    return FileRecord(file.size, checksum.hexdigest())


def check_whole_file(location: Location, manifest: Manifest, name: str) -> None:
    file = check_size(location, name, manifest.files[name].size)
    if _record_of(location.whole_file(name)) != manifest.files[name]:
        raise damaged(file.name, "it fails its checksum")


def check_side_files(folder: Location, manifest: Manifest) -> None:
    """Before a load reads any of them."""
    for name in manifest.side_files:
        try:
            mending(folder, name, partial(check_whole_file, folder, manifest, name))
        except (MissingFile, Unavailable):
            raise
        except ShardprepError:
            raise ShardprepError(
                f"{folder.label}/{name} is damaged, or was changed after the split: it fails its "
                f"checksum. Copy or download it again. {_to_keep(name)}".rstrip()
            ) from None
    refuse_added(folder, manifest, EDITABLE.__contains__)
    if has_tokenizer(manifest.files):
        refuse_added(folder, manifest, is_tokenizer_file)


def refuse_added(folder: Location, manifest: Manifest, is_read: Callable[[str], bool]) -> None:
    """transformers prefers some files to others, so one more can change what it makes of all."""
    for name in filter(is_read, folder.names()):
        if name not in manifest.files:
            raise ShardprepError(
                f"{folder.label}/{name} did not come from the split, so it can't be checked. "
                f"Remove it. {_to_keep(name)}".rstrip()
            )


def _to_keep(name: str) -> str:
    if name in EDITABLE:
        cure = "write the shards again with `shardprep split --model SHARDS --tp N --output NEW`"
        cure += ", or give the values to the load as config=" * (name == "config.json")
    elif is_tokenizer_file(name):
        cure = (
            "save the tokenizer in a folder of its own, and run `shardprep split --model SHARDS "
            "--tp N --tokenizer FOLDER --output NEW`"
        )
    elif is_processor_file(name):
        cure = "make it in the source, and split that again"
    else:
        return ""
    return f"To keep a change of your own, {cure}."


def mending(location: Location, name: str, check: Callable[[], T]) -> T:
    """If the check fails on a cached copy of the file, it runs again on a fresh one."""
    try:
        return check()
    except ShardprepError as error:
        if isinstance(error, Unavailable) or not location.refetch(name):
            raise
    return check()


def open_part(
    location: Location,
    manifest: Manifest,
    part: PartFile,
    on_damage: Callable[[ShardprepError], None] | None = None,
) -> File:
    """With the bytes that `part` describes, however they are stored."""
    size = manifest.files[part.name].size
    if manifest.compressed:
        return Decompressed(check_size(location, part.name, size), manifest.plan, part, on_damage)
    file = check_size(location, part.name, part.size)
    if size != part.size:
        raise damaged(file.name, "its size is not the one that the manifest gives")
    return file


def check_part_identity(manifest: Manifest, part: PartFile, file: File) -> File:
    """That a part is whole, this rank's and from this split, without hashing its data."""
    record = manifest.files[part.name]
    if manifest.layout.has_digest:
        digest = file.read(part.size - DIGEST_BYTES, DIGEST_BYTES)
        if digest.hex() != record.checksum:
            raise foreign_part(file.name)
    if file.read(0, len(part.header)) != part.header:
        raise damaged(file.name, "its header is not the one that the manifest describes")
    return file


def foreign_part(name: str) -> ShardprepError:
    return ShardprepError(
        f"{name} belongs to another rank or another split, or is damaged: its digest is not the "
        "manifest's. Copy or download it again."
    )


def hash_share(
    file: File, start: int, bounds: list[int], advance: Callable[[int], object]
) -> Array:
    sizes = np.diff(bounds).tolist()
    hashes, buffer = np.empty(len(sizes), "<u8"), np.empty(max(sizes, default=0), np.uint8).data
    with file.cursor(start, start + bounds[-1]) as cursor:
        for block, size in enumerate(sizes):
            cursor.read_at(start + bounds[block], buffer[:size])
            hashes[block] = block_hash(buffer[:size])
            advance(size)
    return hashes


def check_part_data(
    manifest: Manifest, part: PartFile, file: File, hashes: Mapping[int, Array]
) -> None:
    ending, checksum = part.ending(np.concatenate([hashes[i] for i in sorted(part.offsets)]))
    if checksum != manifest.files[part.name].checksum:
        raise damaged(file.name, "its data fails its checksum")
    if ending and file.read(part.data_end, len(ending)) != ending:
        raise damaged(file.name, "its table of hashes fails its checksum")
