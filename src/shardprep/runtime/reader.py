"""The fast way to fill a rank's slots: read its files directly."""

from functools import partial

import numpy as np

from shardprep.dtypes import Array
from shardprep.folder.checks import check_part_data, check_part_identity, piece_bounds
from shardprep.folder.checksums import block_hash
from shardprep.runtime.rank_files import RankFiles
from shardprep.runtime.receiver import Receiver
from shardprep.source.files import File


def read_parts(receiver: Receiver, files: RankFiles, rank: int, verify: bool) -> None:
    hashes: dict[int, Array] = {}
    try:
        for part, file in files.parts:
            for entry, start in part.offsets.items():
                bounds = piece_bounds(files.manifest.plan, rank, entry) if verify else None
                if bounds:
                    hashes[entry] = np.zeros(len(bounds) - 1, "<u8")
                read = partial(_read, file, start, hashes.get(entry))
                receiver.fill(receiver.slots[entry], read, bounds)
    finally:
        receiver.wait()
    for index, (part, file) in enumerate(files.parts):
        if verify:
            check_part_data(files.manifest, part, file, hashes)
        check_part_identity(files.folder, files.manifest, part)  # it may have been replaced since
        receiver.part_is_right(index)


def _read(file: File, start: int, hashes: Array | None, buffer: Array, index: int, at: int) -> None:
    with file.stream(start + at, start + at + len(buffer)) as stream:
        stream.read_at(start + at, buffer.data)
    if hashes is not None:
        hashes[index] = block_hash(buffer.data)
