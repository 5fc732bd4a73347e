"""Starting real processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent
SHARDPREP = [sys.executable, "-m", "shardprep"]


def environment(**changes):
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    common = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": path}
    return os.environ | common | {key: str(value) for key, value in changes.items()}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, *options, port=None):
    address = ["--master-addr", "127.0.0.1", "--master-port", port or free_port()]
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        ranks,
        *address,
        *options,
    ]


def deepspeed_launcher(ranks):
    address = ["--master_addr", "127.0.0.1", "--master_port", free_port()]
    return [sys.executable, "-m", "deepspeed.launcher.runner", "--num_gpus", ranks, *address]


# Tests may run as root, and start more ranks than there are cores.
MPIRUN_OPTIONS = ["--oversubscribe", *["--allow-run-as-root"] * (os.geteuid() == 0)]


def start(command, env=None, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen(list(map(str, command)), env=environment(**env or {}), **options)


def finish(process, status=0, input=None):
    try:
        stdout, stderr = process.communicate(input, timeout=300)
    finally:
        process.terminate()
    assert process.returncode == status, f"{stdout}\n{stderr}"
    return subprocess.CompletedProcess(process.args, status, stdout, stderr)


def run(command, status=0, env=None, input=None, **options):
    return finish(start(command, env, stdin=subprocess.PIPE, **options), status, input)


def cli(*arguments, status=0, env=None, **options):
    result = run([*SHARDPREP, *arguments], status, env, **options)
    assert "Traceback" not in result.stderr, result.stderr
    return result
