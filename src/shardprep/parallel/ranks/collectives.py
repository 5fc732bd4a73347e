"""The sums and gathers of a forward pass, and how a rank that fails midway frees the others.

They are plain torch.distributed calls. DeepSpeed's `inference_all_reduce` would compile a
peer-to-peer kernel at tp=2, which spins where NCCL's watchdog can't see it.

A rank that raises halfway through a pass, say for lack of memory, leaves the others waiting in a
collective whose size it does not know. So each rank lists what it has issued. The failed one asks
for the others' lists through the process group's store, and issues the rest with zeros.
"""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Issued = list[tuple[bool, int, str]]  # whether it was a gather, how many elements, their type

_IDLE_SECONDS, _BUSY_SECONDS = 0.2, 0.002  # between looks at the store


@dataclass
class _Round:
    """From one agreement to the next."""

    number: int
    issued: Issued = field(default_factory=list)
    failed_here: bool = False

    @property
    def key(self) -> str:
        return f"shardprep/issued/{self.number}"


class Collectives:
    def __init__(self, group: dist.ProcessGroup, store: Any, device: torch.device) -> None:
        self._group, self._size, self._store, self._device = group, group.size(), store, device
        self._round = _Round(0)
        self._apart: Issued | None = None

    @property
    def issued(self) -> Issued:
        return self._round.issued

    def sum_in_place(self, partial: Tensor) -> None:
        self._note(False, partial)
        dist.all_reduce(partial, group=self._group)

    def gather(self, share: Tensor) -> list[Tensor]:
        shares = list(share.new_empty((self._size, *share.shape)).unbind())
        self._note(True, share)
        dist.all_gather(shares, share, group=self._group)
        return shares

    @contextmanager
    def apart(self) -> Iterator[Issued]:
        """Lists the block's collectives by themselves, and not as issued: a capture runs none."""
        outer, self._apart = self._apart, []
        try:
            yield self._apart
        finally:
            self._apart = outer

    def next_round(self) -> None:
        self._round = _Round(self._round.number + 1)

    def catch_up(self, longer: Issued) -> None:
        for is_gather, count, dtype in longer[len(self.issued) :]:
            kind = getattr(torch, dtype.removeprefix("torch."))
            zeros = torch.zeros(count, dtype=kind, device=self._device)
            (self.gather if is_gather else self.sum_in_place)(zeros)

    def follow_until(self, others_arrive: dist.Work) -> None:
        """For the rank that has failed."""
        self._round.failed_here = True
        self._store.set(self._round.key, "[]")
        while not others_arrive.is_completed():
            self.catch_up(json.loads(self._store.get(self._round.key)))
            time.sleep(_BUSY_SECONDS)

    @contextmanager
    def answering(self) -> Iterator[None]:
        """From another thread, since this one may be blocked in a collective."""
        done = threading.Event()
        thread = threading.Thread(target=self._answer_until, args=(done,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _answer_until(self, done: threading.Event) -> None:
        asked = False
        with suppress(dist.DistError):  # the store's host has died, which the collectives will say
            while not done.wait(_BUSY_SECONDS if asked else _IDLE_SECONDS):
                current = self._round
                if asked := not current.failed_here and self._store.check([current.key]):
                    self._store.set(current.key, json.dumps(current.issued))

    def _note(self, is_gather: bool, tensor: Tensor) -> None:
        if not torch.compiler.is_compiling():
            listed = self.issued if self._apart is None else self._apart
            listed.append((is_gather, tensor.numel(), str(tensor.dtype)))
