"""Rank 0's side of continuous batching: transformers' scheduler picks each step's tokens."""

import sys
from collections.abc import Callable

import torch
from torch import Tensor
from transformers.generation.continuous_batching.requests import RequestState
from transformers.generation.continuous_batching.scheduler import FIFOScheduler

from shardprep.runtime.serving.paged.layout import SEQUENCES, Span
from shardprep.server.engine.ledger import make_ledger
from shardprep.server.engine.sampling import Writing, advance, score
from shardprep.server.wire import Job, Output

_SCORED_TOKENS = 512  # in a step that scores a prompt, since each takes a row of logits


class Batch:
    def __init__(
        self, run: Callable[[list[Span]], Tensor], pages: int, tokens: int, device: torch.device
    ) -> None:
        """`run` computes a step of at most `tokens` tokens on all ranks."""
        self._run, self._tokens, self._device = run, tokens, device
        ledger, self._pages = make_ledger(pages)
        self._scheduler = FIFOScheduler(ledger, None, SEQUENCES)
        self._writings: dict[str, Writing] = {}
        self._scored: dict[str, int] = {}  # how far, for each prompt that is still being scored

    def __len__(self) -> int:
        return len(self._writings)

    def add(self, job: Job) -> None:
        name = str(job.id)
        self._writings[name] = Writing(job, self._device)
        if job.scores_prompt:
            self._scored[name] = 0
        self._enqueue(name)

    def remove(self, job: int) -> None:
        if self._writings.pop(name := str(job), None):
            self._scored.pop(name, None)
            self._dequeue(name)
            self._scheduler.block_new_requests = False

    def step(self) -> list[Output]:
        budget = min(self._tokens, _SCORED_TOKENS) if self._scored else self._tokens
        while not (chosen := self._scheduler.schedule_batch(budget, sys.maxsize)[0]):
            self._evict()
        spans = [self._span(future.state, future.has_new_token) for future in chosen]
        logits, outputs = self._run(spans), []
        row, rows, states = 0, [], []
        for future, span in zip(chosen, spans, strict=True):
            state = future.state
            state.position_offset += len(span.tokens)
            if state.request_id in self._scored:
                outputs.append(self._score(state, logits[row : row + span.wanted]))
            row += span.wanted
            if future.has_new_token:
                rows.append(row - 1)
                states.append(state)
        if states:
            writings = [self._writings[state.request_id] for state in states]
            made = advance(writings, logits if len(rows) == len(logits) else logits[rows])
            for state, writing, output in zip(states, writings, made, strict=True):
                state.tokens_to_process = writing.made[-1:]
                if output.finish:
                    self.remove(output.job)
            outputs += made
        return outputs

    def _span(self, state: RequestState, is_whole: bool) -> Span:
        tokens, start, name = state.tokens_to_process, state.position_offset, state.request_id
        wanted = int(is_whole)
        if name in self._scored:  # after an eviction, some rows have been scored before
            wanted = max(0, start + len(tokens) - self._scored[name])
        return Span(tokens, start, self._pages[name], wanted)

    def _score(self, state: RequestState, logits: Tensor) -> Output:
        name = state.request_id
        job, first = self._writings[name].job, self._scored[name] + 1
        self._scored[name] += len(logits)
        if self._scored[name] == len(job.prompt):
            del self._scored[name]
        following = job.prompt[first : first + len(logits)]
        return Output(job.id, prompt=score(logits, following, job.top_logprobs or 0))

    def _evict(self) -> None:
        """No sequence can go on for want of a page. The newest waits, and is computed again."""
        *_, _oldest, newest = self._scheduler.active_requests  # one alone always fits
        self._dequeue(newest)
        self._enqueue(newest)
        self._scheduler.waiting_requests_order.rotate()  # to the front
        self._scheduler.block_new_requests = True  # until one ends

    def _enqueue(self, name: str) -> None:
        writing = self._writings[name]
        self._scheduler.add_waiting_request(RequestState(name, writing.job.prompt + writing.made))

    def _dequeue(self, name: str) -> None:
        self._scheduler.set_request_cancellation(name)
        self._scheduler.clear_cancelled_requests()
