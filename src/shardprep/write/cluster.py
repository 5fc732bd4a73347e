"""Writes a job's parts as Ray tasks. Ray places them, and runs them again if a worker dies.

A task gets only plain values. Its worker rebuilds the job from the command's own arguments, once
for all the parts that it will write, and the claim in the output proves that it is the same job.
"""

import logging
import os
import re
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager, nullcontext, redirect_stdout, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError, RayTaskError

from shardprep.base.errors import ShardprepError, explaining_os_errors
from shardprep.base.messages import Advance, say
from shardprep.base.version import VERSION
from shardprep.base.workers import thread_count
from shardprep.storage.addresses import without_secrets
from shardprep.storage.crc import Run, add_runs, take_runs
from shardprep.storage.destination import Destination
from shardprep.storage.location import Unavailable
from shardprep.storage.opening import open_destination
from shardprep.write.job import Job
from shardprep.write.journal import read_claim
from shardprep.write.whole_part import write_whole_part

_REPORT_EVERY = 0.5  # seconds
_SAME_EVERYWHERE = (
    "Every node needs the same shardprep and credentials, and must see the source and the output "
    "under the same names: on a shared disk, in a bucket, or for the source on the Hub."
)


@dataclass(frozen=True)
class _Order:
    """All that a worker needs to know."""

    rebuild: Callable[[], Job] = field(compare=False)
    output: str
    claim: str  # its checksum
    folder: str  # where relative paths start


class _Progress:
    """An actor. It holds nothing that the result depends on."""

    def __init__(self) -> None:
        self._done: dict[int, int] = {}

    def note(self, part: int, done: int) -> None:
        self._done[part] = done

    def read(self) -> dict[int, int]:
        return self._done


@contextmanager
def connected(address: str) -> Iterator[None]:
    """A program that is connected already stays so."""
    if ray.is_initialized():
        yield
        return
    try:
        _knock(address)
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, ImportError, RayError) as error:
        raise ShardprepError(
            f"The Ray cluster at {without_secrets(address)} can't be joined ({_gist(error)}). "
            "Give --ray the address that `ray start --head` printed, or auto on one of its nodes."
        ) from None
    with redirect_stdout(sys.stderr):  # Ray reports failed tasks there, also as it shuts down
        try:
            yield
        finally:
            ray.shutdown()


def write_parts(
    rebuild: Callable[[], Job],
    job: Job,
    destination: Destination,
    parts: Sequence[int],
    advance: Advance,
) -> None:
    order = _Order(rebuild, destination.label, job.claim.checksum(), os.getcwd())
    nodes = [node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]]
    nodes = [cpus for cpus in nodes if cpus >= 1]
    if not nodes:
        say("The cluster has no CPUs yet, so this waits for a node that has.")
    elif len(job.plan.parts) < len(nodes):
        say(
            f"Note: {len(job.plan.parts)} parts can't keep {len(nodes)} nodes busy. A smaller "
            "--max-part-size makes more."
        )
    progress: Any = ray.remote(num_cpus=0, max_restarts=-1)(_Progress).remote()
    task = ray.remote(
        # With no node to go by, one CPU: an autoscaler starts none that is too small for a task.
        num_cpus=min(thread_count(), int(min(nodes, default=1))),
        scheduling_strategy="SPREAD",  # a node's network is the limit, not its cores
        retry_exceptions=[Unavailable],
    )(_write)
    running: dict[Any, int] = {task.remote(order, index, progress): index for index in parts}
    shown, report = dict.fromkeys(parts, 0), progress.read.remote()

    def show(index: int, done: int) -> None:
        advance(max(0, done - shown[index]))  # a part that starts again does not go back
        shown[index] = max(done, shown[index])

    try:
        while running:
            for finished in ray.wait(list(running), timeout=_REPORT_EVERY)[0]:
                add_runs(job.source_files, ray.get(finished))
                show(index := running.pop(finished), job.part_bytes(index))
            if ray.wait([report], timeout=0)[0]:
                with suppress(RayError):
                    for index, done in ray.get(report).items():
                        show(index, done)
                report = progress.read.remote()
    except RayError as error:
        raise _explained(error) from None
    finally:
        for unfinished in running:
            ray.cancel(unfinished)
        if running:  # time to give their uploads up
            ray.wait(list(running), num_returns=len(running), timeout=10)
        ray.kill(progress)


def _write(order: _Order, index: int, progress: Any) -> list[tuple[int, int, list[Run]]]:
    """Gives the CRCs of what it read, so that the driver need not read that again."""
    counts, reported = list[int](), time.monotonic()

    def advance(count: int) -> None:
        nonlocal reported
        counts.append(count)
        if time.monotonic() - reported > _REPORT_EVERY:
            reported = time.monotonic()
            progress.note.remote(index, sum(counts))

    has_folder = os.path.isdir(order.folder)
    with explaining_os_errors(), chdir(order.folder) if has_folder else nullcontext():
        job, destination = _opened(order)
        write_whole_part(job, destination, index, advance)
    return take_runs(job.source_files)


@lru_cache(maxsize=1)
def _opened(order: _Order) -> tuple[Job, Destination]:
    destination = open_destination(order.output)
    if (claim := read_claim(destination)) is None or claim.checksum() != order.claim:
        raise ShardprepError(f"It does not see this split in {order.output}. {_SAME_EVERYWHERE}")
    if claim.release != VERSION:
        raise ShardprepError(f"It has shardprep {VERSION}, not {claim.release}. {_SAME_EVERYWHERE}")
    if (job := order.rebuild()).claim != claim:
        raise ShardprepError(f"It sees another source, or one that changed. {_SAME_EVERYWHERE}")
    return job, destination


def _knock(address: str) -> None:
    """Ray would go on trying a wrong address for many minutes."""
    if address not in ("auto", "local"):
        place = urlsplit(address if "://" in address else f"//{address}")
        if not (place.hostname and place.port):
            raise ValueError("it is not HOST:PORT")
        socket.create_connection((place.hostname, place.port), timeout=10).close()


def _explained(error: Exception) -> Exception:
    if isinstance(error, RayTaskError) and isinstance(error.cause, ShardprepError):
        node = re.search(r"\bip=([\w.:]+)", str(error))  # no attribute has it
        who = f"The Ray worker on {node[1]}" if node else "A Ray worker"
        return ShardprepError(f"{who} failed. {error.cause}")
    return ShardprepError(
        f"Ray could not finish a part ({type(error).__name__}: {_gist(error)}). {_SAME_EVERYWHERE} "
        "Run the same command again: it keeps what is done."
    )


def _gist(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1 if "Traceback" in str(error) else 0][:300].rstrip(". ")
