"""Checksums go by block, so that threads never wait on each other's hashing."""

from collections.abc import Iterable

import xxhash

from shardprep.base.dtypes import Array

HASH_BYTES, DIGEST_BYTES = 8, 16

block_hash = xxhash.xxh3_64_intdigest


def file_checksum(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def tensor_checksum(hashes: Array) -> str:
    """From the `[blocks, ranks]` hashes of a tensor's pieces."""
    return xxhash.xxh3_64_hexdigest(hashes.astype("<u8").tobytes())


def part_digest(header: bytes, hashes: Iterable[Array]) -> bytes:
    """From the hashes of one rank's pieces, tensor by tensor in the manifest's order."""
    digest = xxhash.xxh3_128(header)
    for of_tensor in hashes:
        digest.update(of_tensor.astype("<u8").tobytes())
    return digest.digest()
