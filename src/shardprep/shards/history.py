"""Where a folder's values came from."""

from dataclasses import dataclass
from typing import NamedTuple

from shardprep.storage.location import Origin

LICENCE_KEYS = ("license", "license_name", "license_link")


@dataclass(frozen=True)
class MergedAdapter(Origin):
    checksum: str | None = None  # of its trained values. Formats 1 and 2 have none


class Step(NamedTuple):
    """The options of one split that change values. Each reshard may add a step."""

    dtype: str | None = None
    quantize: str | None = None
    adapters: tuple[MergedAdapter, ...] = ()


class History(NamedTuple):
    origin: Origin
    licence: dict[str, str]
    steps: tuple[Step, ...] = ()
    carried_lost: bool = False  # an old format or a layout left out any prediction layers

    @property
    def adapters(self) -> list[MergedAdapter]:
        return [adapter for step in self.steps for adapter in step.adapters]

    def then(self, step: Step) -> "History":
        return self._replace(steps=(*self.steps, step)) if any(step) else self
