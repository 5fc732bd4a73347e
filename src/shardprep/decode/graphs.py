"""Captures a model's steps as CUDA graphs, and replays them."""

import atexit
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from traceback import extract_tb
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from shardprep.base.garbage import no_collections
from shardprep.decode.support import NO_MEMORY, Unsupported


class GraphRunner(dict[Hashable, tuple[torch.cuda.CUDAGraph, Any]]):
    """Each step's graph and outputs. They share one pool, so a replay spoils earlier outputs."""

    def capture(self, key: Hashable, step: Callable[[], Any], device: torch.device) -> None:
        """Run `step` once before, to load its kernels. Meanwhile no thread may wait for the GPU.

        After `Unsupported` the GPU has run nothing, and is fit for more work.
        """
        pool = next((graph.pool() for graph, _ in self.values()), None)
        try:
            self[key] = _record(step, device, pool)
        except torch.OutOfMemoryError:
            raise Unsupported(NO_MEMORY) from None
        except RuntimeError as error:
            frames = extract_tb(error.__traceback__)
            frame = next((one for one in frames[::-1] if one.filename != __file__), frames[-1])
            place = f"{frame.name} in {Path(frame.filename).name}"
            if "synchroniz" in str(error) or "between CPU and CUDA" in str(error):
                raise Unsupported(f"{place} waits for the GPU in the middle of a step") from None
            raise Unsupported(f"{place} raised: {str(error).partition(chr(10))[0]}") from None

    def replay(self, key: Hashable) -> Any:
        graph, outputs = self[key]
        graph.replay()
        return outputs


def _record(
    step: Callable[[], Any], device: torch.device, pool: Any
) -> tuple[torch.cuda.CUDAGraph, Any]:
    graph = torch.cuda.CUDAGraph()
    _keeper().watch(graph)
    # Only this thread is restricted, since NCCL's watchdog goes on asking after its events.
    recording = torch.cuda.graph(graph, pool, _stream(device), "thread_local")
    # A collection could destroy another graph, which CUDA forbids during a capture.
    with (
        no_collections(),
        torch.cuda.device(device),
        recording,
        _waiting_raises(),
        _ScalarsOnDevice(),
    ):
        return graph, step()


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """torch's own stream for captures is on whichever GPU was current at the first one."""
    return torch.cuda.Stream(device)


class _ScalarsOnDevice(TorchFunctionMode):
    """`torch.tensor(0.0, device=...)`, as in every eager mask, would copy from the host."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tensor and args and isinstance(args[0], int | float):
            return torch.full((), *args, **kwargs or {})
        return func(*args, **kwargs or {})


@contextmanager
def _waiting_raises() -> Iterator[None]:
    """Before CUDA sees it. A capture that CUDA ends leaves torch's random stream unusable."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class _Keeper:
    """NCCL waits forever to shut down while a graph holds its collectives, so these go first.

    `destroy_process_group` has no hook. It shuts down all that torch lists, by falling name.
    """

    def __init__(self) -> None:
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        atexit.register(self.shutdown)

    def watch(self, graph: torch.cuda.CUDAGraph) -> None:
        if dist.is_initialized() and dist.get_world_size() > 1:
            self._graphs.add(graph)
            names: Any = dist.distributed_c10d._world.pg_names
            names[self] = "~shardprep's graphs"

    def shutdown(self) -> None:
        for graph in list(self._graphs):
            graph.reset()
        self._graphs.clear()

    abort = shutdown


_keeper = cache(_Keeper)
