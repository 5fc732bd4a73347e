"""Sends the decoding steps of `generate` to graphs. The prompt's pass runs as ever.

It sits inside the lockstep's wrappers. Ranks vote at a call's first step and around each capture,
so all hold the same graphs; a replay needs no agreement of its own.
"""

import copy
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple
from weakref import ref

import torch
import transformers
from torch import Tensor

from shardprep.base.messages import say
from shardprep.decode.attention import attention_by_mask
from shardprep.decode.fusion import Fusion
from shardprep.decode.graphs import GraphRunner
from shardprep.decode.static_cache import CacheArena, FixedLayer, capacity_for, filled
from shardprep.decode.support import NO_MEMORY, Unsupported, why_no_graph
from shardprep.parallel.lockstep.forward import DIFFERENT_INPUTS, wrap_method
from shardprep.parallel.ranks.collectives import Issued
from shardprep.parallel.ranks.world import Group

MOST_GRAPHS = 16


class StepArguments(NamedTuple):
    """The arguments of a forward pass."""

    inputs: dict[str, Any]  # apart from the next two
    mask: Any
    cache: Any
    cache_name: str
    length: int  # of the cache

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "StepArguments | None":
        """None unless it adds one token to a cache."""
        inputs = dict(arguments)
        name = next((k for k, v in inputs.items() if isinstance(v, transformers.Cache)), None)
        ids = inputs.get("input_ids", inputs.get("decoder_input_ids"))
        if name is None or ids is None or ids.shape[1] != 1:
            return None
        mask, cache = inputs.pop("attention_mask", None), inputs.pop(name)
        if isinstance(kinds := inputs.get("mm_token_type_ids"), Tensor):
            inputs["mm_token_type_ids"] = kinds[..., -1:]  # older transformers passes all tokens'
        length = int(cache.get_seq_length())
        return cls(inputs, mask, cache, name, length) if length else None

    @property
    def batch(self) -> int:
        return len(self.inputs["input_ids"])

    @property
    def form(self) -> object:
        """All that a graph takes to be fixed."""
        return tuple(
            (name, (value.shape, value.dtype) if isinstance(value, Tensor) else value)
            for name, value in self.inputs.items()
        )


class StaticStep:
    """One step's inputs at fixed addresses, for one batch size and one size of cache."""

    def __init__(self, given: StepArguments, arena: CacheArena, capacity: int) -> None:
        self.capacity, self._cache_name = capacity, given.cache_name
        device = arena.layers[0][0].device
        self._inputs = {
            name: value.to(device, copy=True) if isinstance(value, Tensor) else value
            for name, value in given.inputs.items()
        }
        self._mask = torch.zeros(given.batch, capacity, dtype=torch.long, device=device)
        self._length = self._mask.new_zeros(())
        fixed = {
            layer: FixedLayer(keys, values, self._length, layer.is_sliding)
            for (keys, values), layer in zip(arena.layers, filled(given.cache), strict=True)
        }
        layers = [fixed.get(layer, layer) for layer in given.cache.layers]
        self._cache = transformers.Cache(layers=layers)
        self.issued: Issued = []  # the collectives in its graph

    def take(self, given: StepArguments, follows_the_last: bool) -> None:
        for name, value in given.inputs.items():
            if isinstance(value, Tensor):
                self._inputs[name].copy_(value)
        if not follows_the_last:
            self._mask.zero_()
        self._mask[:, : given.length + 1] = 1 if given.mask is None else given.mask
        self._length.fill_(given.length)

    def run(self, forward: Callable[..., Any]) -> Any:
        return forward(**self._inputs, attention_mask=self._mask, **{self._cache_name: self._cache})


@dataclass
class _CallState:
    thread: int = field(default_factory=threading.get_ident)
    cache: "ref[Any] | None" = None  # the first to take a step; guidance has a second
    form: object = None
    step: StaticStep | None = None
    is_eager: bool = False


class GraphDecoder:
    def __init__(self, model: Any, group: Group) -> None:
        self._model, self._group = model, group
        self._one_call, self._one_pass = threading.RLock(), threading.RLock()
        self._call: _CallState | None = None
        self._steps: dict[tuple[object, int], StaticStep] = {}  # by form and capacity, oldest first
        self._arena, self._graphs = CacheArena(), GraphRunner()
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
                self._call = _CallState()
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
            elif call and is_mine and not args and (given := StepArguments.of(kwargs)):
                # What is made here must be writable in later calls, whatever their mode.
                with torch.inference_mode(False), torch.no_grad():
                    if (outputs := self._decode(call, given, forward)) is not None:
                        outputs[given.cache_name] = given.cache
                        self._arena.lend(given.cache, given.length + 1)
                        return outputs
            return forward(*args, **kwargs)

    def _decode(self, call: _CallState, given: StepArguments, forward: Callable[..., Any]) -> Any:
        """None if the pass must run as ever."""
        if call.cache is None:
            self._begin(call, given)
        elif call.cache() is given.cache and call.form != given.form:
            self._give_up(call, "the inputs change their shapes from step to step")
        if call.is_eager or not call.cache or call.cache() is not given.cache:
            return None
        step = call.step
        if step and given.length < step.capacity and self._arena.holds(given.cache):
            return self._replay(step, given, follows_the_last=True)
        capacity = capacity_for(given.length)
        step = call.step = self._steps.get((call.form, capacity))
        if step:
            self._arena.move_in(given.cache, given.length, capacity)
            return self._replay(step, given, follows_the_last=False)
        try:
            return self._first_step(call, given, forward, capacity)
        except BaseException:
            self._forget()
            raise

    def _replay(self, step: StaticStep, given: StepArguments, follows_the_last: bool) -> Any:
        step.take(given, follows_the_last)
        # First, in case the launch blocks: a rank that has failed follows this list.
        self._group.collectives.issued.extend(step.issued)
        return _cloned(self._graphs.replay(step))

    def _begin(self, call: _CallState, given: StepArguments) -> None:
        call.cache = ref(given.cache)
        reason = self._failure or why_no_graph(
            self._model, given.cache, given.inputs, given.mask, given.length
        )
        if self._state != self._current_state():
            self._fusion = None
            self._forget()
        if not self._arena.layers:
            self._forget()
        if self._vote(call, reason, has_lost_graphs=not self._steps):
            call.form = given.form

    def _first_step(
        self, call: _CallState, given: StepArguments, forward: Callable[..., Any], capacity: int
    ) -> Any:
        """It runs without a graph, which also loads its kernels, and is then captured."""
        reason = None
        if not self._arena.has_room(given.batch, capacity):
            self._forget()
        try:
            if not self._fusion:
                self._fusion, self._state = Fusion(self._model), self._current_state()
            self._arena.move_in(given.cache, given.length, capacity)
            step = StaticStep(given, self._arena, capacity)
        except torch.OutOfMemoryError:
            reason = NO_MEMORY
        if not self._vote(call, reason) or not self._fusion:
            self._forget()
            return None
        step.take(given, follows_the_last=False)
        with self._fusion.applied(), attention_by_mask(self._model.get_decoder()):
            outputs = step.run(forward)
            try:
                with self._group.collectives.apart() as step.issued:
                    self._graphs.capture(step, lambda: step.run(forward), self._model.device)
            except Unsupported as error:
                reason = str(error)
                self._failure = None if reason == NO_MEMORY else reason
        if self._vote(call, reason):
            call.step = self._steps[call.form, capacity] = step
            if len(self._steps) > MOST_GRAPHS:
                del self._graphs[self._steps.pop(next(iter(self._steps)))]
            return outputs
        self._forget()  # the cache still holds all that it held, so the step is simply run again
        return None

    def _vote(self, call: _CallState, reason: str | None, has_lost_graphs: bool = False) -> bool:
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

    def _give_up(self, call: _CallState, reason: str) -> None:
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
        self._steps, self._arena, self._graphs = {}, CacheArena(), GraphRunner()

    def _current_state(self) -> object:
        """What a script may change between calls, and a graph would not notice."""
        tensors = [one.data_ptr() for one in chain(self._model.parameters(), self._model.buffers())]
        return tensors, self._model.get_decoder().config._attn_implementation


def _cloned(outputs: Any) -> Any:
    """The next replay writes over a graph's own."""
    if isinstance(outputs, dict):  # transformers' outputs among them, which refuse `update`
        outputs = copy.copy(outputs)
        for name, value in list(outputs.items()):
            outputs[name] = _cloned(value)
    elif isinstance(outputs, tuple | list):
        outputs = type(outputs)(map(_cloned, outputs))
    return outputs.clone() if isinstance(outputs, Tensor) else outputs
