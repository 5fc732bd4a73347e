"""The processes of a launch: their groups, and failing together."""

import atexit
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from itertools import count
from math import ceil
from typing import Any, TypeVar, cast
from weakref import WeakSet

import deepspeed
import torch
import torch.distributed as dist

from shardprep.base.errors import ShardprepError, explaining_os_errors
from shardprep.base.launch import find_launch, local_rank
from shardprep.base.messages import say
from shardprep.parallel.ranks.agreement import Agreement
from shardprep.parallel.ranks.collectives import Collectives
from shardprep.parallel.ranks.devices import choose_gpus, seat_of

T = TypeVar("T")

_PATIENCE = timedelta(days=1)  # for a rank that is downloading; a dead one is noticed at once


class Group:
    """The ranks that serve one replica. Also the `mpu` object that DeepSpeed asks for."""

    def __init__(
        self,
        replica: int,
        compute: dist.ProcessGroup,
        control: dist.ProcessGroup,  # on the CPU, for small agreements
        device: torch.device,
    ) -> None:
        self.rank, self.size, self.replica = control.rank(), control.size(), replica
        self.compute, self.control = compute, control
        # A connection of its own, since NCCL can block the shared one while it starts.
        store = control.get_group_store().clone()  # type: ignore[attr-defined]
        self.collectives = Collectives(compute, store, device)
        self.agreement = Agreement(control, self.collectives)
        self.serials = count()  # of the models that have been loaded on these ranks
        self.batch_managers: WeakSet[Any] = WeakSet()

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
        patience = max(_PATIENCE, _timeout_of(default_group))
        self._control = dist.new_group(backend="gloo", timeout=patience)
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

    def group(self, tp: int, device: torch.device) -> Group:
        if tp not in self._groups:
            whole = cast(dist.ProcessGroup, dist.group.WORLD)
            timeout = _timeout_of(whole)
            # If the script chose none, gloo keeps its own default, which is longer than NCCL's.
            on_gloo = None if timeout == dist.constants.default_pg_nccl_timeout else timeout
            # Every process must take part in making every group.
            for replica in range(self.size // tp):
                ranks = list(range(replica * tp, (replica + 1) * tp))
                compute = whole if tp == self.size else dist.new_group(ranks, timeout)
                control = dist.new_group(ranks, on_gloo, backend="gloo")
                if self.rank in ranks:
                    self._groups[tp] = Group(replica, compute, control, device)
        return self._groups[tp]


_world_of = cache(World)


def _timeout_of(group: dist.ProcessGroup) -> timedelta:
    """torch has no public way to read it, and 2.16 gives a few milliseconds less than was set."""
    timeout: timedelta = group._get_backend(group._device_types[0]).options._timeout
    return timedelta(seconds=ceil(timeout.total_seconds()))


def join() -> tuple[World, torch.device]:
    """Reuse the script's process group, or make one."""
    _show_errors_without_traceback()
    accelerator, ours = deepspeed.get_accelerator(), not dist.is_initialized()
    on_cpu = accelerator.device_name() == "cpu"
    if on_cpu:
        # DeepSpeed's shared-memory all-reduce needs a compiler, and crashes on some CPUs.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if ours:
        _make_group("gloo" if on_cpu else accelerator.communication_backend_name())
    world = _world_of(dist.group.WORLD)
    if not on_cpu:
        seats = world.gather(seat_of(accelerator, local_rank()))
        accelerator.set_device(choose_gpus(seats, exclusive=ours)[world.rank])
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)
    return world, torch.device(accelerator.current_device_name())


def _make_group(backend: str) -> None:
    placed = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
    launch = None if placed else find_launch()
    if launch:
        os.environ.update(launch.variables())
    try:
        if placed or launch:
            dist.init_process_group(backend)
        else:
            store = dist.HashStore()  # type: ignore[attr-defined]
            dist.init_process_group(backend, store=store, rank=0, world_size=1)
    except dist.DistError as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise ShardprepError(
            f"The ranks could not meet at {os.getenv('MASTER_ADDR')}, port "
            f"{os.getenv('MASTER_PORT')}: {reason}. For every rank, set MASTER_ADDR to rank 0's "
            "host and MASTER_PORT to a free port."
        ) from error
    if backend == "gloo":  # whose threads can abort a process that exits without this
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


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
