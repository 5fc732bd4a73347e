"""The server's view of its replicas and their requests, and the metrics of both."""

import asyncio
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from shardprep.base.errors import ShardprepError
from shardprep.base.messages import say
from shardprep.parallel.ranks.forking import ForkedWorld
from shardprep.server.api.protocol import ApiError, hung_up
from shardprep.server.wire import (
    Cancel,
    Output,
    Outputs,
    Ready,
    SequenceRequest,
    framed,
    read_message,
)

_SECONDS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60)

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

_counter = partial(Counter, namespace="shardprep", registry=REGISTRY)
_gauge = partial(Gauge, namespace="shardprep", registry=REGISTRY)
_histogram = partial(Histogram, namespace="shardprep", registry=REGISTRY, buckets=_SECONDS)

RESPONSES = _counter("responses", "Answers to requests for completions.", ["status"])
_PROMPT_TOKENS = _counter("prompt_tokens", "Tokens sent to replicas.")
_GENERATED_TOKENS = _counter("generated_tokens", "Tokens that a replica made.", ["replica"])
_FIRST_TOKEN = _histogram("time_to_first_token_seconds", "From a request's admission.")
_NEXT_TOKEN = _histogram("time_between_tokens_seconds", "Within a choice.")
_PLACES = _gauge("places_taken", "Choices that count to --max-requests.")
_SEQUENCES = _gauge("replica_sequences", "Choices running or waiting.", ["replica"])
_UP = _gauge("replica_up", "Whether it can answer.", ["replica"])


class Replica:
    def __init__(self, number: int, world: ForkedWorld, end: socket.socket) -> None:
        self.number, self._world, self._end = number, world, end
        self.ready: Ready | None = None  # while it can answer
        self.failure = ""
        self.sequences: dict[int, ActiveRequest] = {}
        self._up, self._held = _UP.labels(number), _SEQUENCES.labels(number)
        self._made = _GENERATED_TOKENS.labels(number)

    def send(self, message: SequenceRequest | Cancel) -> None:
        if not self._writer.is_closing():
            self._writer.write(framed(message))

    async def watch(self, on_change: Callable[["Replica"], None]) -> None:
        loop = asyncio.get_running_loop()
        ended: asyncio.Queue[str] = asyncio.Queue()

        def wait() -> None:
            try:
                self._world.wait()
            except ShardprepError as error:
                with suppress(RuntimeError):  # the loop has closed, and the server ended the ranks
                    loop.call_soon_threadsafe(ended.put_nowait, str(error))

        reader, self._writer = await asyncio.open_unix_connection(sock=self._end)
        listening = asyncio.create_task(self._listen(reader, on_change))
        threading.Thread(target=wait, daemon=True).start()
        try:
            self.failure = await ended.get()
        finally:
            listening.cancel()
            self._writer.transport.abort()
        self.ready = None
        self._up.set(0)
        self._held.set(0)
        for active in set(self.sequences.values()):
            active.close(ApiError("The replica that had this request failed. Retry.", status=503))
        on_change(self)

    async def _listen(
        self, reader: asyncio.StreamReader, on_change: Callable[["Replica"], None]
    ) -> None:
        with suppress(EOFError, ConnectionError):  # `watch` hears why
            while True:
                match await read_message(reader):
                    case Ready() as ready:
                        self.ready = ready
                        self._up.set(1)
                        on_change(self)
                    case Outputs(outputs=outputs, held=held):
                        self._held.set(held)
                        self._made.inc(sum(output.token is not None for output in outputs))
                        for output in outputs:
                            if active := self.sequences.get(output.sequence):
                                active.deliver(output)


class Replicas:
    def __init__(self, replicas: list[Replica], places: int) -> None:
        self.all, self.places, self.taken = replicas, places, 0
        self._turn = 0
        _PLACES.set_function(lambda: self.taken)

    def model(self) -> Ready:
        """What every living replica can do."""
        return min((r.ready for r in self._living() if r.ready), key=lambda ready: ready.context)

    def admit(self, choices: int) -> "ActiveRequest":
        if choices > self.places:
            raise ApiError(f"`n` times the prompts is {choices}; the most is {self.places}.", "n")
        if self.taken + choices > self.places:
            raise ApiError("The queue is full. Retry shortly.", status=429, code="queue_full")
        return ActiveRequest(self, choices)

    def least_busy(self, length: int) -> Replica:
        """Equals take turns. One that came up since the request was checked may be too small."""
        able = [r for r in self._living() if r.ready and r.ready.context >= length]
        if not able:
            raise ApiError("The replica for this request failed. Retry.", status=503)
        self._turn = (self._turn + 1) % len(able)
        return min(able[self._turn :] + able[: self._turn], key=lambda r: len(r.sequences))

    def _living(self) -> list[Replica]:
        if living := [replica for replica in self.all if replica.ready]:
            return living
        state = "has failed" if all(r.failure for r in self.all) else "is still loading"
        raise ApiError(f"The model {state}.", status=503)


class ActiveRequest:
    """A request's places in the queue, and the outputs of its sequences."""

    def __init__(self, replicas: Replicas, places: int) -> None:
        self._replicas, self._places, self._admitted = replicas, places, time.monotonic()
        replicas.taken += places
        self._outputs: asyncio.Queue[Output | ApiError] = asyncio.Queue()
        self._running: dict[int, Replica] = {}
        self._last_token: dict[int, float] = {}

    def submit(self, sequence: SequenceRequest) -> None:
        if not self._places:
            raise hung_up()
        has_encoder = self._replicas.model().is_encoder_decoder
        length = 0 if has_encoder else len(sequence.prompt) + sequence.max_tokens - 1
        replica = self._replicas.least_busy(length)
        self._running[sequence.id], replica.sequences[sequence.id] = replica, self
        replica.send(sequence)
        _PROMPT_TOKENS.inc(len(sequence.prompt))

    def deliver(self, output: Output) -> None:
        if output.error:
            say(f"A request failed in generate, with {output.error.partition(':')[0]}.")
            self.close(ApiError(f"The model failed on this request. {output.error}", status=500))
            return
        if output.token:
            now, last = time.monotonic(), self._last_token.get(output.sequence)
            histogram = _NEXT_TOKEN if last else _FIRST_TOKEN
            histogram.observe(now - (last or self._admitted))
            self._last_token[output.sequence] = now
        if output.finish:
            del self._running.pop(output.sequence).sequences[output.sequence]
        self._outputs.put_nowait(output)

    async def next_output(self) -> Output:
        if isinstance(output := await self._outputs.get(), ApiError):
            raise output
        return output

    def cancel(self, sequence: int) -> None:
        if replica := self._running.pop(sequence, None):
            del replica.sequences[sequence]
            replica.send(Cancel(sequence))

    def close(self, why: ApiError) -> None:
        """Frees the places. `why` is for whoever still waits for outputs."""
        for sequence in list(self._running):
            self.cancel(sequence)
        self._replicas.taken -= self._places
        self._places = 0
        self._outputs.put_nowait(why)
