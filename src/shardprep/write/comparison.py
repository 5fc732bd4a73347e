"""Cuts a source again, writing nothing, to compare it with shards tensor by tensor."""

from collections.abc import Sequence
from contextlib import suppress

from shardprep.base.checksums import tensor_checksum
from shardprep.base.messages import byte_progress
from shardprep.shards.manifest import Manifest
from shardprep.tensors.tensor import Tensor
from shardprep.write.cutting import Hashes, Sink, cut_tensors


class _Enough(Exception):
    pass


class _Comparison(Sink):
    def __init__(self, manifest: Manifest, first_only: bool) -> None:
        self._expected, self._first_only = manifest.checksums, first_only
        self.hashes = Hashes(manifest.plan)
        self.different: list[int] = []

    def finished(self, entry: int, block: int, size: int) -> None:
        is_last = block == self.hashes.blocks_of(entry).stop - 1
        if is_last and tensor_checksum(self.hashes.of_entry(entry)) != self._expected[entry]:
            self.different.append(entry)
            if self._first_only:
                raise _Enough


def differing(manifest: Manifest, tensors: Sequence[Tensor], first_only: bool = False) -> list[str]:
    """The names of the entries whose values are not those of `tensors`."""
    comparison = _Comparison(manifest, first_only)
    with suppress(_Enough), byte_progress("Comparing", sum(t.nbytes for t in tensors)) as advance:
        cut_tensors(manifest.plan, tensors, comparison.hashes, comparison, advance)
    return [manifest.plan.entries[index].name for index in sorted(comparison.different)]
