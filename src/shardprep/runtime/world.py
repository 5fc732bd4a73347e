"""The processes of a launch: their device, their groups, and failing together."""

import atexit
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar, cast

import deepspeed
import torch
import torch.distributed as dist

from shardprep.errors import ShardprepError, explaining_os_errors
from shardprep.messages import say

T = TypeVar("T")

_PATIENCE = timedelta(days=1)  # for a rank that is downloading; a dead one is noticed at once


@dataclass(frozen=True)
class Group:
    """The ranks that serve one replica. Also the `mpu` object that DeepSpeed asks for."""

    rank: int
    size: int
    replica: int
    compute: dist.ProcessGroup
    control: dist.ProcessGroup  # on the CPU, for small agreements

    def get_model_parallel_group(self) -> dist.ProcessGroup:
        return self.compute

    def get_model_parallel_rank(self) -> int:
        return self.rank

    def get_model_parallel_world_size(self) -> int:
        return self.size

    def __deepcopy__(self, memo: object) -> "Group":
        return self


class World:
    def __init__(self, default_group: dist.ProcessGroup) -> None:
        self.rank, self.size = default_group.rank(), default_group.size()
        self._control = dist.new_group(backend="gloo", timeout=_PATIENCE)
        self._groups: dict[int, Group] = {}

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._control)
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the body fails on any rank, every rank raises that rank's message."""
        failure: Exception | None = None
        try:
            with explaining_os_errors():
                yield
        except Exception as error:
            failure = error
        known = isinstance(failure, ShardprepError)
        message = failure and (str(failure) if known else f"{type(failure).__name__}: {failure}")
        # The others may be hours into a download; don't keep the reason until they are done.
        early = threading.Timer(5, say, [f"Rank {self.rank} has failed: {message}"])
        if failure:
            early.start()
        try:
            messages = self.gather(message)
        finally:
            early.cancel()
        if failure and (not known or len(set(messages)) == 1):
            raise failure
        for rank, text in enumerate(messages):
            if text:
                raise ShardprepError(f"Rank {rank}: {text}") from failure

    def group(self, tp: int) -> Group:
        if tp not in self._groups:
            # Every process must take part in making every group.
            for replica in range(self.size // tp):
                ranks = list(range(replica * tp, (replica + 1) * tp))
                compute = dist.group.WORLD if tp == self.size else dist.new_group(ranks)
                control = dist.new_group(ranks, backend="gloo")
                if self.rank in ranks:
                    compute = cast(dist.ProcessGroup, compute)
                    self._groups[tp] = Group(self.rank % tp, tp, replica, compute, control)
        return self._groups[tp]


_world_of = cache(World)


def join() -> tuple[World, torch.device]:
    """Reuse the script's process group, or make one."""
    accelerator, ours = deepspeed.get_accelerator(), not dist.is_initialized()
    local_rank, on_cpu = int(os.environ.get("LOCAL_RANK", -1)), accelerator.device_name() == "cpu"
    if on_cpu:
        # DeepSpeed's shared-memory all-reduce needs a compiler, and crashes on some CPUs.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    elif 0 <= local_rank < accelerator.device_count():
        accelerator.set_device(local_rank)
    if ours:
        backend = "gloo" if on_cpu else accelerator.communication_backend_name()
        if "RANK" in os.environ and "MASTER_ADDR" in os.environ:
            dist.init_process_group(backend)
        else:
            store = dist.HashStore()  # type: ignore[attr-defined]
            dist.init_process_group(backend, store=store, rank=0, world_size=1)
        if on_cpu:  # gloo's threads can abort a process that exits without this
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)
    _show_errors_without_traceback()
    world = _world_of(dist.group.WORLD)
    with world.together():
        if ours and not on_cpu and local_rank >= accelerator.device_count():
            raise ShardprepError(
                f"This is local rank {local_rank}, but the machine has "
                f"{accelerator.device_count()} GPUs and each rank needs its own. "
                "Start fewer ranks, on shards with a smaller tp."
            )
    return world, torch.device(accelerator.current_device_name())


@cache
def _show_errors_without_traceback() -> None:
    """Only for an uncaught ShardprepError, whose message is all that there is to know."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        if isinstance(error, ShardprepError):
            say(f"Error: {error}")
        else:
            previous(kind, error, traceback)

    sys.excepthook = hook
