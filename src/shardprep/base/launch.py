"""Reads this process's place in its launch from the variables that the launcher set."""

import os
import re
import socket
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from shardprep.base.errors import ShardprepError

Variables = Mapping[str, str]

_PORTS = range(20000, 30000)  # below those that the kernel hands out
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's batch, extern and interactive steps are above


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    local_rank: int
    local_size: int
    job: str = ""  # the same on all ranks, and different for each launch
    first_host: str | None = None  # where rank 0 should be

    def variables(self) -> dict[str, str]:
        """As torchrun sets them, which is what torch, DeepSpeed and scripts read."""
        port = os.environ.get("MASTER_PORT") or _PORTS[zlib.crc32(self.job.encode()) % len(_PORTS)]
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.size),
            "LOCAL_RANK": str(local_rank()),
            "LOCAL_WORLD_SIZE": str(self.local_size),
            "MASTER_ADDR": os.environ.get("MASTER_ADDR") or self._address(),
            "MASTER_PORT": str(port),
        }

    def _address(self) -> str:
        if self.local_size == self.size:
            return "127.0.0.1"
        if self.first_host and (self.rank > 0 or _is_this_host(self.first_host)):
            return self.first_host
        raise ShardprepError(
            "These ranks span several hosts, and the launcher does not say which has rank 0. Set "
            "MASTER_ADDR to that host for every rank: with `mpirun -x MASTER_ADDR=HOST`, by "
            "exporting it before srun, or for deepspeed in the file .deepspeed_env."
        )


def _is_this_host(name: str) -> bool:
    try:
        family, kind, _, _, address = socket.getaddrinfo(name, 0)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(address)
    except OSError:
        return False
    return True


def _open_mpi(env: Variables) -> Launch | None:
    if "OMPI_COMM_WORLD_RANK" not in env:
        return None
    names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    rank, size, local_rank, local_size = (int(env[f"OMPI_COMM_WORLD_{name}"]) for name in names)
    # Open MPI 4 gives mpirun's own addresses, as in "123.0;tcp://10.0.0.1,10.1.0.1:5678".
    mpirun = re.search(r"tcp://([\d.]+)", env.get("OMPI_MCA_orte_hnp_uri", ""))
    job = env.get("PMIX_NAMESPACE", "")
    return Launch(rank, size, local_rank, local_size, job, mpirun[1] if mpirun else None)


def _mpich(env: Variables) -> Launch | None:
    """Also Intel MPI, which has the same launcher."""
    if "MPI_LOCALRANKID" not in env:
        return None
    names = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    rank, size, local_rank, local_size = (int(env[name]) for name in names)
    return Launch(rank, size, local_rank, local_size)


def _srun(env: Variables) -> Launch | None:
    """A batch script or an interactive shell has a task count too, but is one process."""
    step = env.get("SLURM_STEP_ID") or env.get("SLURM_STEPID") or "0"
    in_step = any(name.startswith("SLURM_STEP") for name in env) and int(step) < _FIRST_SPECIAL_STEP
    if "SLURM_PROCID" not in env or not in_step or "SLURM_PTY_PORT" in env:
        return None
    size = int(env.get("SLURM_STEP_NUM_TASKS") or env["SLURM_NTASKS"])
    # "2(x3),1" is two tasks on each of three nodes, and one on the fourth.
    layout = env.get("SLURM_STEP_TASKS_PER_NODE") or env.get("SLURM_TASKS_PER_NODE", "")
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", layout)
    tasks = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    # "gpu[07-09,12],big3" starts with gpu07.
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST", "")
    return Launch(
        rank=int(env["SLURM_PROCID"]),
        size=size,
        local_rank=int(env.get("SLURM_LOCALID", 0)),
        local_size=tasks[int(env.get("SLURM_NODEID", 0))] if tasks else 1,
        job=f"{env.get('SLURM_JOB_ID')}.{step}",
        first_host=re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0],
    )


def find_launch() -> Launch | None:
    """For launchers that, unlike torchrun and DeepSpeed's own, set no RANK."""
    # In this order, since srun may have started mpirun's daemons.
    return _open_mpi(os.environ) or _mpich(os.environ) or _srun(os.environ)


def local_rank() -> int:
    launch = find_launch()
    return int(os.environ.get("LOCAL_RANK") or (launch.local_rank if launch else 0))


def local_size() -> int:
    """How many ranks run on this machine."""
    launch = find_launch()
    given = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE")
    return int(given or (launch.local_size if launch else 1))
