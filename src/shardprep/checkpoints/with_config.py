"""`--config`: a folder of weights, with the small files that it lacks taken from another model."""

from pathlib import Path

from shardprep.base import limits
from shardprep.base.errors import ShardprepError, UsageError
from shardprep.base.file_names import MANIFEST
from shardprep.base.messages import say
from shardprep.checkpoints.licence import CARD
from shardprep.encodings.settings import SETTINGS_FILES
from shardprep.shards.side_files import has_tokenizer, is_side_file, is_tokenizer_file
from shardprep.storage.files import File
from shardprep.storage.location import Location

_CONFIG = "config.json"


class WithConfig(Location):
    """The folder's own files win: training may have changed the vocabulary or the context."""

    def __init__(self, own: Location, other: Location) -> None:
        self._own, self._other = self.parts = own, other
        self.label, self.origin = own.label, own.origin
        self.pinned, self.whole = own.pinned, own.whole
        self.parallel_reads, self.chosen_file = own.parallel_reads, own.chosen_file
        wanted = [n for n in other.names() if n in (_CONFIG, CARD) or is_side_file(n)]
        wanted = [name for name in wanted if name not in SETTINGS_FILES]  # of other weights
        if has_tokenizer(own.names()):  # two are never mixed
            wanted = [name for name in wanted if not is_tokenizer_file(name)]
        self._lent = {name for name in wanted if other.has(name) and not own.has(name)}

    def names(self) -> list[str]:
        return sorted({*self._own.names(), *self._lent})

    def names_in(self, folder: str) -> list[str]:
        return self._own.names_in(folder)

    def has(self, name: str) -> bool:
        return self._of(name).has(name)

    def size(self, name: str) -> int:
        return self._of(name).size(name)

    def read(self, name: str, limit: int) -> bytes:
        return self._of(name).read(name, limit)

    def local_path(self, name: str) -> Path:
        return self._of(name).local_path(name)

    def file(self, name: str) -> File:
        return self._of(name).file(name)

    def local_file(self, name: str) -> File:
        return self._of(name).local_file(name)

    def fetch(self, names: list[str]) -> Path:
        return self._own.fetch(names)

    def _of(self, name: str) -> Location:
        return self._other if isinstance(name, str) and name in self._lent else self._own


def with_config(location: Location, other: Location) -> Location:
    if location.has(MANIFEST):
        raise UsageError(f"{location.label} holds shards, which have a config. Leave out --config.")
    if not other.has(_CONFIG):
        advice = other.missing_advice or "Give --config the model that training started from."
        raise ShardprepError(f"{other.label} has no {_CONFIG}. {advice}")
    if location.has(_CONFIG):
        own, given = (one.read(_CONFIG, limits.CONFIG_BYTES) for one in (location, other))
        if own != given:
            say(f"Note: {location.label} has a {_CONFIG} of its own, which is the one used.")
    return WithConfig(location, other)


def parts_of(location: Location) -> list[Location]:
    """Those that an output must not overwrite."""
    return list(location.parts) if isinstance(location, WithConfig) else [location]
