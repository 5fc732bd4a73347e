"""Rank 0's loop: take the server's jobs, have the other ranks compute along, and answer."""

import time
from typing import Any, NoReturn

from torch import Tensor

from shardprep.runtime.serving.paged.layout import Span
from shardprep.runtime.serving.paged.runner import Runner
from shardprep.server.engine.alone import run_alone
from shardprep.server.engine.batch import Batch
from shardprep.server.wire import Cancel, Channel, Job, Output, Outputs, Step


class Leader:
    def __init__(
        self, model: Any, runner: Runner | None, server: Channel, followers: list[Channel]
    ) -> None:
        self._model, self._server, self._followers = model, server, followers
        self._alone: dict[int, Job] = {}  # in order, the one under way first
        self._batch: Batch | None = None
        if runner:

            def run_on_all(spans: list[Span]) -> Tensor:
                self._tell_followers(Step(spans))
                return runner.run(spans)

            self._batch = Batch(run_on_all, runner.pages, runner.most_tokens, model.device)

    def run(self) -> NoReturn:
        batch_turn_ends = 0.0  # a job that ran alone owes the batch as much time as it took
        while True:
            self._take_messages(wait=not self._held())
            started = time.monotonic()
            if self._batch and (not self._alone or started < batch_turn_ends):
                self._send(self._batch.step())
            elif self._alone:
                job = next(iter(self._alone.values()))
                self._tell_followers(job)
                run_alone(self._model, job, self._report)
                batch_turn_ends = 2 * time.monotonic() - started

    def _take_messages(self, wait: bool = False) -> None:
        while wait or self._server.has_message():
            wait = False
            match self._server.receive():
                case Job() as job if self._batch is None or job.media:
                    self._alone[job.id] = job
                case Job() as job if self._batch is not None:
                    self._batch.add(job)
                case Cancel(id=cancelled):
                    self._alone.pop(cancelled, None)
                    if self._batch:
                        self._batch.remove(cancelled)
                    self._send([])

    def _report(self, output: Output) -> bool:
        if output.finish or output.error:
            self._alone.pop(output.job, None)
        self._send([output])
        self._take_messages()
        return output.job not in self._alone

    def _held(self) -> int:
        return len(self._alone) + len(self._batch or ())

    def _send(self, outputs: list[Output]) -> None:
        self._server.send(Outputs(outputs, self._held()))

    def _tell_followers(self, message: Job | Step) -> None:
        for follower in self._followers:
            follower.send(message)
