"""Sends the decoding steps of `generate` to graphs. The prompt's pass runs as ever.

It sits inside the lockstep's wrappers. Ranks vote at a call's first step and around each capture,
so all hold the same graphs; a replay needs no agreement of its own.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any
from weakref import ref

import torch

from shardprep.base.messages import say
from shardprep.decode import obstacles
from shardprep.decode.attention import attention_for_one_token
from shardprep.decode.cache import Arena, capacity_for
from shardprep.decode.capture import NO_MEMORY, Uncapturable
from shardprep.decode.fusing.fusion import Fusion
from shardprep.decode.step import Request, Step
from shardprep.parallel.lockstep.forward import DIFFERENT_INPUTS, wrap_method
from shardprep.parallel.ranks.world import Group

MOST_GRAPHS = 16


@dataclass
class _Call:
    thread: int = field(default_factory=threading.get_ident)
    cache: "ref[Any] | None" = None  # the first to take a step; guidance has a second
    form: object = None
    step: Step | None = None
    is_eager: bool = False


class Graphs:
    def __init__(self, model: Any, group: Group) -> None:
        self._model, self._group = model, group
        self._one_call, self._one_pass = threading.RLock(), threading.RLock()
        self._call: _Call | None = None
        self._steps: dict[tuple[object, int], Step] = {}  # by form and capacity, oldest first
        self._arena = Arena()
        self._fusion: Fusion | None = None
        self._state: object = None
        self._failure: str | None = None
        self._noted: set[str] = set()
        wrap_method(model, "generate", self._generate)
        wrap_method(model, "forward", self._forward)

    def _generate(self, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._one_call:
            if self._call:
                return generate(*args, **kwargs)
            try:
                self._call = _Call()
                return generate(*args, **kwargs)
            finally:
                self._call = None
                self._arena.move_out()

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        with self._one_pass:  # the layers are fused while a step is captured
            call = self._call
            is_mine = call and call.thread == threading.get_ident() and not call.is_eager
            if call and is_mine and kwargs.get("use_cache") is False:
                self._give_up(call, "use_cache is off")
            elif call and is_mine and not args and (request := Request.of(kwargs)):
                # What is made here must be writable in later calls, whatever their mode.
                with torch.inference_mode(False), torch.no_grad():
                    if (outputs := self._decode(call, request, forward)) is not None:
                        outputs[request.cache_name] = request.cache
                        self._arena.lend(request.cache, request.length + 1)
                        return outputs
            return forward(*args, **kwargs)

    def _decode(self, call: _Call, request: Request, forward: Callable[..., Any]) -> Any:
        """None if the pass must run as ever."""
        if call.cache is None:
            self._begin(call, request)
        elif call.cache() is request.cache and call.form != request.form:
            self._give_up(call, "the inputs change their shapes from step to step")
        if call.is_eager or not call.cache or call.cache() is not request.cache:
            return None
        step = call.step
        if step and request.length < step.capacity and self._arena.holds(request.cache):
            step.take(request, follows_the_last=True)
            return step.replay(self._group.collectives)
        capacity = capacity_for(request.length)
        step = call.step = self._steps.get((call.form, capacity))
        if step:
            self._arena.move_in(request.cache, request.length, capacity)
            step.take(request, follows_the_last=False)
            return step.replay(self._group.collectives)
        try:
            return self._first_step(call, request, forward, capacity)
        except BaseException:
            self._forget()
            raise

    def _begin(self, call: _Call, request: Request) -> None:
        call.cache = ref(request.cache)
        reason = (
            self._failure
            or obstacles.in_the_model(self._model)
            or obstacles.in_the_cache(self._model, request.cache)
            or obstacles.in_the_inputs(request.inputs, request.mask, request.length)
        )
        if self._state != self._current_state():
            self._fusion = None
            self._forget()
        if not self._arena.layers:
            self._forget()
        if self._vote(call, reason, has_lost_graphs=not self._steps):
            call.form = request.form

    def _first_step(
        self, call: _Call, request: Request, forward: Callable[..., Any], capacity: int
    ) -> Any:
        """It runs without a graph, which also loads its kernels, and is then captured."""
        reason = None
        if not self._arena.has_room(request.batch, capacity):
            self._forget()
        try:
            if not self._fusion:
                self._fusion, self._state = Fusion(self._model), self._current_state()
            self._arena.move_in(request.cache, request.length, capacity)
            step = Step(request, self._arena, capacity)
        except torch.OutOfMemoryError:
            reason = NO_MEMORY
        if not self._vote(call, reason) or not self._fusion:
            self._forget()
            return None
        step.take(request, follows_the_last=False)
        with self._fusion.applied(), attention_for_one_token(self._model.get_decoder()):
            outputs = step.run(forward)
            try:
                pool = next((other.pool for other in self._steps.values()), None)
                step.capture(forward, self._group.collectives, pool)
            except Uncapturable as error:
                reason = str(error)
                self._failure = None if reason == NO_MEMORY else reason
        if self._vote(call, reason):
            call.step = self._steps[call.form, capacity] = step
            if len(self._steps) > MOST_GRAPHS:
                del self._steps[next(iter(self._steps))]
            return outputs
        self._forget()  # the cache still holds all that it held, so the step is simply run again
        return None

    def _vote(self, call: _Call, reason: str | None, has_lost_graphs: bool = False) -> bool:
        """Whether no rank has a reason against graphs. The first that has one gives it."""
        group = self._group
        votes = torch.zeros(group.size + 1, dtype=torch.uint8, device="cpu")
        votes[group.rank], votes[-1] = bool(reason), has_lost_graphs
        if group.size > 1:
            group.agreement.require_same("graphs", DIFFERENT_INPUTS, votes)
        *against, lost = votes.tolist()
        if lost:
            self._forget()
        if reason and against.index(1) == group.rank:
            self._note(reason)
        call.is_eager = any(against)
        return not call.is_eager

    def _give_up(self, call: _Call, reason: str) -> None:
        """For a reason that all ranks have."""
        call.is_eager = True
        if self._group.rank == 0:
            self._note(reason)

    def _note(self, reason: str) -> None:
        if reason not in self._noted:
            self._noted.add(reason)
            say(f"Decoding without a CUDA graph, since {reason}.")

    def _forget(self) -> None:
        """A cache that has moved in keeps the memory, for as long as it needs it."""
        self._steps, self._arena = {}, Arena()

    def _current_state(self) -> object:
        """What a script may change between calls, and a graph would not notice."""
        tensors = [
            tensor.data_ptr()
            for module in self._model.modules()
            for tensor in chain(module._parameters.values(), module._buffers.values())
            if tensor is not None
        ]
        return tensors, self._model.get_decoder().config._attn_implementation
