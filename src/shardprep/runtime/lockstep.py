"""Keeps a replica's ranks on the same inputs and the same random draws."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
import transformers
import xxhash

from shardprep.errors import ShardprepError
from shardprep.runtime.world import Group


class Lockstep:
    def __init__(
        self, model: Any, group: Group, device: torch.device, require_loaded: Callable[[], None]
    ) -> None:
        self._group, self._gpus = group, [device] if device.type == "cuda" else []
        self._generating = False
        model.register_forward_pre_hook(self._before_forward, with_kwargs=True)
        if not model.can_generate():
            return
        generate = model.generate

        @wraps(generate)
        def generate_in_step(*args: Any, **kwargs: Any) -> Any:
            require_loaded()
            self._require_same(args, kwargs, model.generation_config)
            self._stop_together(kwargs, kwargs.get("generation_config") or model.generation_config)
            self._generating = True  # every later input follows from these, so none is compared
            try:
                with self._shared_random_state():
                    return generate(*args, **kwargs)
            finally:
                self._generating = False

        model.generate = generate_in_step

    def _before_forward(self, model: Any, args: Any, kwargs: Any) -> None:
        if not self._generating:
            self._require_same(args, kwargs)

    def _require_same(self, *arguments: Any) -> None:
        if self._group.size == 1:
            return
        fingerprint = xxhash.xxh3_64()
        for data in _contents(arguments):
            fingerprint.update(data)
        mine = torch.tensor([fingerprint.intdigest() >> 1], device="cpu")
        everyone = [torch.empty_like(mine) for _ in range(self._group.size)]
        dist.all_gather(everyone, mine, group=self._group.control)
        if others := [rank for rank, theirs in enumerate(everyone) if theirs != everyone[0]]:
            raise ShardprepError(
                f"Rank {others[0]} was given different inputs or options from rank 0 of its "
                "replica. A replica's ranks compute one result together: pass all of them the "
                "same prompts, for instance by broadcasting from rank 0."
            )

    def _stop_together(self, kwargs: dict[str, Any], config: Any) -> None:
        """A clock or a user's criterion may stop one rank a step before the others."""
        criteria = transformers.StoppingCriteriaList(kwargs.get("stopping_criteria") or [])
        if seconds := kwargs.get("max_time", config.max_time):
            criteria.append(transformers.MaxTimeCriteria(seconds))
        if not criteria or self._group.size == 1:
            return

        def on_any_rank(input_ids: torch.Tensor, scores: Any, **extra: Any) -> torch.Tensor:
            stop = criteria(input_ids, scores, **extra).to("cpu", torch.uint8)
            dist.all_reduce(stop, dist.ReduceOp.MAX, group=self._group.control)
            return stop.to(input_ids.device, torch.bool)  # type: ignore[no-any-return]

        # transformers pads finished rows only if some criterion has an eos_token_id.
        ends = [criterion for criterion in criteria if hasattr(criterion, "eos_token_id")]
        kwargs["stopping_criteria"] = transformers.StoppingCriteriaList([on_any_rank, *ends])
        if seconds:
            kwargs["max_time"] = float("inf")

    @contextmanager
    def _shared_random_state(self) -> Iterator[None]:
        """All draw from rank 0's stream, so replica 0 samples just as plain transformers does."""
        group, states = self._group, []
        leads, own_stream = group.rank == 0, group.rank == group.replica == 0
        # DeepSpeed gives every replica one random state, so the others derive their own from it.
        seed = int(torch.randint(2**62, (), device="cpu")) + group.replica if group.replica else 0
        with torch.random.fork_rng(self._gpus, enabled=not own_stream):
            generators = [torch.default_generator]
            generators += [torch.cuda.default_generators[gpu.index] for gpu in self._gpus]
            for generator in generators:
                if leads and group.replica:
                    generator.manual_seed(seed)
                states.append(generator.get_state())
            if group.size > 1:
                for generator, state in zip(generators, states, strict=True):
                    dist.broadcast(state, group.replica * group.size, group=group.control)
                    generator.set_state(state)
            yield


def _contents(value: Any) -> Iterator[bytes]:
    """Streamers, caches and other objects are left out: ranks may rightly differ in those."""
    if isinstance(value, torch.Tensor):
        yield f"{value.dtype}{value.shape}".encode()
        yield value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, transformers.GenerationConfig):
        yield from _contents({k: v for k, v in vars(value).items() if not k.startswith("_")})
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            for data in _contents(value[key]):
                yield str(key).encode() + data
    elif isinstance(value, list | tuple):
        yield b"[%d]" % len(value)
        for item in value:
            yield from _contents(item)
    elif isinstance(value, str | int | float):
        yield ascii(value).encode()
