"""A step's spans as flat lists of numbers, which the model and the attention kernel read."""

from dataclasses import dataclass, field

from msgspec import Struct
from torch import Tensor

PAGE = 32  # tokens
SEQUENCES = 128  # in one step


class Span(Struct, array_like=True):
    """One sequence's part in a step."""

    tokens: list[int]
    start: int  # the first one's position
    pages: list[int]  # of the whole sequence, these tokens included
    wanted: int  # how many of the last tokens need logits


@dataclass
class Layout:
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)  # where each token's key and value go
    wanted: list[int] = field(default_factory=list)  # the tokens that need logits
    # Four numbers for each run of one sequence's tokens that the kernel takes together: where it
    # starts in the step, its length, its first position, and where its sequence starts in `table`.
    tiles: list[int] = field(default_factory=list)
    table: list[int] = field(default_factory=list)  # each sequence's pages in turn


@dataclass
class Inputs:
    """A layout on the device, with the spans that it came from."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    wanted: Tensor
    tiles: Tensor
    table: Tensor
    spans: list[Span]


def tile_length(tokens: int) -> int:
    """Small steps are mostly sequences with one token each, and large ones mostly prompts."""
    return 4 if tokens <= SEQUENCES else 16


def lay_out(spans: list[Span], size: int, spare_page: int) -> Layout:
    """Padded to `size` tokens, and to as many tiles and logits as any such step can have."""
    layout, length = Layout(), tile_length(size)
    for span in spans:
        first, count = len(layout.tokens), len(span.tokens)
        positions = range(span.start, span.start + count)
        layout.tokens += span.tokens
        layout.positions += positions
        layout.slots += [span.pages[at // PAGE] * PAGE + at % PAGE for at in positions]
        layout.wanted += range(first + count - span.wanted, first + count)
        for done in range(0, count, length):
            tile = first + done, min(length, count - done), span.start + done, len(layout.table)
            layout.tiles += tile
        layout.table += span.pages
    # Padding attends to the spare page, so that it too is made of finite numbers.
    real = len(layout.tokens)
    for first in range(real, size, length):
        layout.tiles += first, min(length, size - first), 0, len(layout.table)
    layout.table.append(spare_page)
    layout.tokens += [0] * (size - real)
    layout.positions += [0] * (size - real)
    layout.slots += [spare_page * PAGE] * (size - real)
    layout.wanted += [0] * (min(size, SEQUENCES) - len(layout.wanted))
    layout.tiles += [0] * (4 * min(size, size // length + SEQUENCES + 1) - len(layout.tiles))
    return layout
