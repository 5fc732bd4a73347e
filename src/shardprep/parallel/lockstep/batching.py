"""transformers' continuous batching across a replica's ranks.

Given a device mesh, its manager has rank 0 schedule for all, and shares the seed and the cache's
size. It runs the model from a thread of its own, perhaps as a CUDA graph.
"""

import copy
from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch.distributed.device_mesh import DeviceMesh

from shardprep.base.launch import local_size
from shardprep.loader.memory import free_memory
from shardprep.parallel.lockstep.forward import Lockstep, wrap_method
from shardprep.parallel.ranks.agreement import Agreement
from shardprep.parallel.ranks.world import Group


class Batching:
    def __init__(self, model: Any, lockstep: Lockstep, group: Group, key_value_heads: int) -> None:
        self._model, self._lockstep, self._group = model, lockstep, group
        self._key_value_heads = key_value_heads
        self._helper: Any = None
        wrap_method(model, "generate_batch", self._generate_batch)
        wrap_method(model, "init_continuous_batching", self._make_manager)

    def _generate_batch(self, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            inputs = [args, {k: v for k, v in kwargs.items() if k != "progress_bar"}]
            self._lockstep.require_same_inputs("generate_batch", inputs)
            self._lockstep.agreement.signals.release()
            return generate(*args, **kwargs)

        return self._lockstep.call(run, lambda made: [r.generated_tokens for r in made.values()])

    def _make_manager(self, make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            inputs = [args, kwargs, self._model.generation_config]
            self._lockstep.require_same_inputs("init_continuous_batching", inputs)
            manager = make(*args, **kwargs)
            settings = manager.continuous_batching_config
            if self._model.device.type == "cpu":
                settings.max_memory_percent = min(settings.max_memory_percent or 1, _host_share())
            if self._helper is None:
                mesh = DeviceMesh.from_group(self._group.compute, self._model.device.type)
                self._helper = type(manager.distributed_helper)(mesh, settings.cpu_group_timeout)
            # One for all managers. torch would give a replica's next group the same name, and its
            # ranks would then dial the addresses of the last.
            self._helper.destroy_cpu_comm_group = lambda: None
            manager.distributed_helper = self._helper
            manager.is_tp_driver = self._helper.is_tp_driver
            manager.model = _View(self._model, self._lockstep, self._group, self._key_value_heads)
            self._group.batch_managers.add(manager)
            return manager

        return self._lockstep.call(run)


def _host_share() -> float:
    """Each rank's cache would otherwise fill nearly all of the host. Together they get half."""
    free = free_memory(torch.device("cpu")) or 0
    return float(free / 2 / local_size() / psutil.virtual_memory().total)


class _View:
    """The model as a manager must see it: with this rank's heads, and its inputs unchecked."""

    def __init__(self, model: Any, lockstep: Lockstep, group: Group, key_value_heads: int) -> None:
        agreement = Agreement(group.control, group.collectives)  # the caller's thread has the other
        vars(self).update(_model=model, _lockstep=lockstep, _agreement=agreement, tp_plan={})
        vars(self).update(_key_value_heads=key_value_heads)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)

    @property
    def config(self) -> Any:
        config = copy.copy(self._model.config.get_text_config())
        config.num_key_value_heads = self._key_value_heads
        return config

    def __call__(self, **inputs: Any) -> Any:
        if torch.compiler.is_compiling():
            return type(self._model).forward(self._model, **inputs)

        def run() -> Any:
            with self._lockstep.agreed_pass():
                return self._model(**inputs)

        return self._agreement.call(run)
