"""A Ray cluster on loopback, each node in processes of its own."""

import secrets
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from support.processes import free_port, start

# In its loopback mode Ray lets no node join, and otherwise it swaps 127.0.0.1 for the machine's
# address. So only this command leaves that mode, and the node's processes stay in it.
_JOIN = """
from ray._private import ray_constants, services
from ray.scripts import scripts
ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda *_, **__: "127.0.0.1"
scripts.main()
"""
_LONGEST_START = 180  # seconds; Ray itself tries for a quarter of an hour


class RayCluster:
    """One node with one CPU for each environment. The first is the head."""

    def __init__(self, environments, head_cpus=1):
        self._home = Path(tempfile.mkdtemp())  # short, for the names of Ray's sockets
        # With no such file the head asks the clouds' metadata addresses where it is running,
        # even when usage reports are off.
        (self._home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self.environment = {
            "HOME": self._home,
            "RAY_TMPDIR": self._home,
            "RAY_AUTH_TOKEN": secrets.token_hex(32),  # which its nodes and drivers must share
            "RAY_USAGE_STATS_ENABLED": 0,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,  # on any system, this keeps Ray on loopback
            "RAY_memory_monitor_refresh_ms": 0,  # other tests may be filling the machine
        }
        port = free_port()
        self.address, self._nodes = f"127.0.0.1:{port}", []
        head = ["--head", "--port", port, "--include-dashboard=false", "--disable-usage-stats"]
        try:
            self._add_node(head, environments[0], head_cpus)
            for settings in environments[1:]:
                self.add_worker(settings)
        except BaseException:
            self.close()
            raise

    def add_worker(self, settings):
        self._add_node(["--address", self.address], settings, 1)

    def processes(self, node=None):
        tops = self._nodes if node is None else [self._nodes[node]]
        return [p for top in tops if top.is_running() for p in (top, *top.children(recursive=True))]

    def workers(self, node):
        """Those that are writing a part."""
        found = []
        for process in self.processes(node):
            with suppress(psutil.NoSuchProcess):
                found += [process] * " ".join(process.cmdline()).startswith("ray::_write")
        return found

    def close(self):
        for process in (processes := self.processes()):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=1)
        shutil.rmtree(self._home, ignore_errors=True)

    def _add_node(self, role, settings, cpus):
        options = ["--node-ip-address", "127.0.0.1", "--num-cpus", cpus, "--num-gpus", 0]
        options += ["--block", "--object-store-memory", 80 * 10**6, "--min-worker-port", 0]
        options += ["--max-worker-port", 0, "--dashboard-agent-listen-port", 0]
        program = ["-c", _JOIN] if self._nodes else ["-m", "ray.scripts.scripts"]
        command = [sys.executable, "-u", *program, "start", *role, *options]
        log = self._home / f"node-{len(self._nodes)}.log"
        with log.open("w") as file:
            process = start(command, self.environment | settings, stdout=file, stderr=file)
        self._nodes.append(psutil.Process(process.pid))
        deadline = time.monotonic() + _LONGEST_START
        while "Ray runtime started" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
