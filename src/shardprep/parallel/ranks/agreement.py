"""How a replica's ranks compare notes: one small collective, which carries errors and stops too.

A call into the model is a series of agreements, the last at its very end. A rank that raises
anywhere says so in its next one, which meets whichever the others have reached. Then all leave the
call, having issued the same collectives, so the next call starts clean.
"""

import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from shardprep.base.errors import ShardprepError
from shardprep.parallel.ranks.collectives import Collectives
from shardprep.parallel.ranks.fingerprint import fingerprint
from shardprep.parallel.ranks.signals import Signals

T = TypeVar("T")

_FAILED = [-1, -1]  # no fingerprint is negative
_DIFFERENT_RESULTS = "came to a different result from rank 0 of its replica."


class Agreement:
    def __init__(self, control: dist.ProcessGroup, collectives: Collectives) -> None:
        self._control, self._collectives = control, collectives
        self.turn = threading.RLock()
        self.signals = Signals()
        self.in_call = False
        self._postponed: BaseException | None = None  # raised here; the others don't know yet
        self._verdict: BaseException | None = None  # all know that the call is over

    def call(self, body: Callable[[], T], outcome: Callable[[T], object] = lambda _: None) -> T:
        """Run `body` in this thread's turn. Every rank returns, with one `outcome`, or raises."""
        with self.turn:
            if self.in_call:
                return body()
            with self.signals.intercepted(), self._collectives.answering():
                self.in_call = True
                try:
                    result = body()
                    self.require_same(("end", outcome(result)), _DIFFERENT_RESULTS)
                    return result
                except BaseException as error:
                    self.signals.hold()
                    if self._verdict is None:
                        self._report(error)
                    raise
                finally:
                    self.in_call, self._postponed, self._verdict = False, None, None

    def postpone(self, error: BaseException) -> None:
        """Raise it at the next agreement, for the others are on their way into a forward pass."""
        self._postponed = self._postponed or error

    def require_same(self, value: object, complaint: str, stops: Tensor | None = None) -> None:
        """Signals stay held afterwards. `stops`, on the CPU, gains every other rank's ones."""
        self.signals.hold()
        if earlier := self._verdict or self._postponed:
            raise earlier
        mine = [fingerprint(value), fingerprint(stops)]
        try:
            everyone, sent = self._send(mine)
            sent.wait()
            values, stop_sets = zip(*(theirs.tolist() for theirs in everyone), strict=True)
            if len(set(values)) > 1:
                odd = next(rank for rank, theirs in enumerate(values) if theirs != values[0])
                raise ShardprepError(self._settle(None, f"Rank {odd} {complaint}"))
            self._collectives.next_round()
            if stops is not None and len(set(stop_sets)) > 1:
                dist.all_reduce(stops, dist.ReduceOp.MAX, group=self._control)
        except BaseException as error:
            self._verdict = error
            raise

    def _send(self, message: list[int]) -> tuple[list[Tensor], dist.Work]:
        mine = torch.tensor(message, device="cpu")
        everyone = [torch.empty_like(mine) for _ in range(self._control.size())]
        sent = dist.all_gather(everyone, mine, group=self._control, async_op=True)
        return everyone, cast(dist.Work, sent)

    def _report(self, error: BaseException) -> None:
        if isinstance(error, torch.OutOfMemoryError):  # following the others takes a little room
            traceback.clear_frames(error.__traceback__)
        with suppress(RuntimeError):  # a rank has died, and this one's own error says more
            _, sent = self._send(_FAILED)
            self._collectives.follow_until(sent)
            sent.wait()
            self._settle("".join(traceback.format_exception_only(error)).strip(), "")

    def _settle(self, failure: str | None, complaint: str) -> str:
        """Once all know that something is wrong: draw level, and find out what it is."""
        mine = failure, complaint, self._collectives.issued
        reports = [mine] * self._control.size()
        dist.all_gather_object(reports, mine, group=self._control)
        failures, complaints, issued = zip(*reports, strict=True)
        self._collectives.catch_up(max(issued, key=len))  # on GPUs, some may have run ahead
        self._collectives.next_round()
        for rank, text in enumerate(failures):
            if text:
                return f"Rank {rank} of this replica raised {text}"
        return str(complaints[0])
