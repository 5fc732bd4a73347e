"""Picks the tokens of each batch, and the pages of the cache that hold them. It has no tensors."""

from collections import deque
from dataclasses import dataclass, field

from shardprep.decode.paged import PAGE, SEQUENCES, TokenSpan

_SCORED_TOKENS = 512  # in a batch that scores a prompt, since each takes a row of logits
_RESERVE = 0.15  # of the pages. With fewer free, prompts wait and leave them to decoding


@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    tokens: list[int]  # the prompt, and then each that the caller samples and appends
    first_wanted: int  # the first position whose logits are yet to be given out
    computed: int = 0  # how many tokens have their keys and values in the cache
    pages: list[int] = field(default_factory=list)


class PageTable:
    def __init__(self, count: int) -> None:
        self.count, self.free = count, list(reversed(range(count)))

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Gives it the pages for `length` tokens, or none if too few are free."""
        missing = -(-length // PAGE) - len(sequence.pages)
        if missing > len(self.free):
            return False
        for _ in range(missing):
            sequence.pages.append(self.free.pop())
        return True

    def release(self, sequence: Sequence) -> None:
        self.free += reversed(sequence.pages)
        sequence.pages, sequence.computed = [], 0


class Scheduler:
    """First come, first served, with decoding before prefill. Each sequence must fit by itself."""

    def __init__(self, pages: int, token_budget: int) -> None:
        self._table, self._token_budget = PageTable(pages), token_budget
        self._sequences: dict[int, Sequence] = {}
        self._running: list[Sequence] = []  # those with pages. All came before any that waits
        self._waiting: deque[Sequence] = deque()
        self._admits = True  # not from a preemption until a sequence ends, or it would recur

    def add(self, id: int, prompt: list[int], scores_prompt: bool) -> None:
        self._sequences[id] = Sequence(id, list(prompt), 0 if scores_prompt else len(prompt) - 1)
        self._waiting.append(self._sequences[id])

    def remove(self, id: int) -> None:
        sequence = self._sequences.pop(id)
        (self._running if sequence.pages else self._waiting).remove(sequence)
        self._table.release(sequence)
        self._admits = True

    def schedule(self) -> dict[Sequence, TokenSpan]:
        """The next batch. The caller appends a token to each sequence that it computes in full."""
        while not (batch := self._fill_batch()):
            self._preempt()
        return batch

    def _fill_batch(self) -> dict[Sequence, TokenSpan]:
        batch: dict[Sequence, TokenSpan] = {}
        budget = self._token_budget
        if any(s.first_wanted < len(s.tokens) - 1 for s in self._sequences.values()):
            budget = min(budget, _SCORED_TOKENS)

        def take(sequence: Sequence) -> bool:
            nonlocal budget
            start = sequence.computed
            end = min(len(sequence.tokens), start + budget)
            if not budget or len(batch) == SEQUENCES or not self._table.grow(sequence, end):
                return False
            wanted = max(0, end - sequence.first_wanted)  # none again after a preemption
            batch[sequence] = TokenSpan(sequence.tokens[start:end], start, sequence.pages, wanted)
            sequence.computed = end
            sequence.first_wanted += wanted
            budget -= end - start
            return True

        has_room = len(self._table.free) >= _RESERVE * self._table.count
        prefilling = []
        for sequence in self._running:
            if sequence.computed == len(sequence.tokens) - 1:
                take(sequence)
            else:
                prefilling.append(sequence)
        for sequence in prefilling:
            if has_room or not batch:
                take(sequence)
        while self._admits and self._waiting and (has_room or not batch) and take(self._waiting[0]):
            self._running.append(self._waiting.popleft())
        return batch

    def _preempt(self) -> None:
        """All lack a page. The newest gives up its own, and is computed again later."""
        newest = self._running.pop()
        self._table.release(newest)
        self._waiting.appendleft(newest)
        self._admits = False
