"""`generate` across a replica's ranks: the same tokens, random draws and stops on all."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor

from shardprep.parallel.lockstep.forward import Lockstep, wrap_method
from shardprep.parallel.ranks.agreement import Agreement
from shardprep.parallel.ranks.fingerprint import fingerprint, mark_caches
from shardprep.parallel.ranks.world import Group

_MAY_DIFFER = ("streamer", "stopping_criteria")
_ONE_PASS_A_STEP = ("greedy_search", "sample")
_DIFFERENT_TOKENS = (
    "chose different tokens from rank 0 of its replica. Give all ranks the same logits processors, "
    "prefix_allowed_tokens_fn and assistant model, and let nothing else draw from torch's random "
    "stream during generate."
)


class Generating:
    def __init__(self, model: Any, lockstep: Lockstep, group: Group, device: torch.device) -> None:
        self._model, self._lockstep, self._agreement = model, lockstep, lockstep.agreement
        self._group, self._device = group, device
        self._arguments: dict[str, Any] = {}  # of the call under way
        wrap_method(model, "generate", self._generate)
        wrap_method(model, "_get_stopping_criteria", self._criteria)
        wrap_method(model, "get_compiled_call", self._compiled_call)

    def _generate(self, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            call = inspect.signature(generate).bind(*args, **kwargs)
            given = call.arguments
            inputs = {name: value for name, value in given.items() if name not in _MAY_DIFFER}
            inputs["assistant_model"] = type(given.get("assistant_model")).__name__
            history = self._lockstep.require_same_inputs(
                "generate", [inputs, self._model.generation_config]
            )
            if given.get("streamer") is not None:
                given["streamer"] = _Streamer(given["streamer"], self._agreement)
            outer, self._arguments = self._arguments, given
            try:
                with shared_random_state(self._group, self._device):
                    self._agreement.signals.release()
                    result = generate(*call.args, **call.kwargs)
            finally:
                self._arguments, self._lockstep.next_pass_is_agreed = outer, False
            mark_caches([inputs, result], fingerprint([history, _tokens(result)]))
            return result

        return self._lockstep.call(run, _tokens)

    def _criteria(self, build: Callable[..., Any], /, generation_config: Any, **kwargs: Any) -> Any:
        """transformers' whole list, with the clock and the stop strings, wherever they were set."""
        mode = generation_config.get_generation_mode(self._arguments.get("assistant_model"))
        simple = mode in _ONE_PASS_A_STEP and not self._arguments.get("custom_generate")
        return _EachStep(build(generation_config, **kwargs), self._lockstep, simple)

    def _compiled_call(self, compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._lockstep.checked(compiled(*args, **kwargs))


class _EachStep(transformers.StoppingCriteriaList):  # type: ignore[misc]
    """A decoding step's one agreement, on its tokens, its stops and anything that was raised."""

    def __init__(self, criteria: list[Any], lockstep: Lockstep, pass_is_next: bool) -> None:
        super().__init__(criteria)
        # Beams and drafts do more between here and the next pass, so that is checked by itself.
        self._lockstep, self._pass_is_next = lockstep, pass_is_next

    def __call__(self, input_ids: Tensor, scores: Any, **extra: Any) -> Tensor:
        agreement = self._lockstep.agreement
        agreement.signals.release()
        stops: Tensor = super().__call__(input_ids, scores, **extra).to("cpu", torch.uint8)
        tokens = input_ids[:, -1] if self._pass_is_next else input_ids
        agreement.require_same([input_ids.shape, tokens, stops.shape], _DIFFERENT_TOKENS, stops)
        self._lockstep.next_pass_is_agreed = self._pass_is_next
        return stops.to(input_ids.device, torch.bool)


class _Streamer:
    """A streamer runs after the step's agreement, so what it raises waits for the next one."""

    def __init__(self, streamer: Any, agreement: Agreement) -> None:
        self._streamer, self._agreement, self._failed = streamer, agreement, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._streamer, name)

    def put(self, tokens: Tensor) -> None:
        self._attempt(lambda: self._streamer.put(tokens))

    def end(self) -> None:
        self._attempt(lambda: self._streamer.end())

    def _attempt(self, action: Callable[[], None]) -> None:
        try:
            if not self._failed:
                self._agreement.signals.release()  # it may block on its client
                action()
            self._agreement.signals.hold()
        except BaseException as error:
            self._agreement.signals.hold()
            self._agreement.postpone(error)
            self._failed = True


def _tokens(result: Any) -> Tensor | None:
    tokens = getattr(result, "sequences", result)
    return tokens if isinstance(tokens, Tensor) else None


@contextmanager
def shared_random_state(group: Group, device: torch.device) -> Iterator[None]:
    """All draw from rank 0's stream, so replica 0 samples just as plain transformers does."""
    gpus, states = [device] if device.type == "cuda" else [], []
    leads, own_stream = group.rank == 0, group.rank == group.replica == 0
    # DeepSpeed gives every replica one random state, so the others derive their own from it.
    seed = int(torch.randint(2**62, (), device="cpu")) + group.replica if group.replica else 0
    with torch.random.fork_rng(gpus, enabled=not own_stream):
        generators = [torch.default_generator]
        generators += [torch.cuda.default_generators[gpu.index] for gpu in gpus]
        for generator in generators:
            if leads and group.replica:
                generator.manual_seed(seed)
            states.append(generator.get_state())
        if group.size > 1:
            for generator, state in zip(generators, states, strict=True):
                dist.broadcast(state, group.replica * group.size, group=group.control)
                generator.set_state(state)
        yield
