"""Real ranks that stay up between tests, since starting them costs far more than a tiny model.

`Ranks(2).run(function, ...)` calls a module-level function in every rank and returns the results.
"""

import gc
import os
import pickle
import socket
import sys
import tempfile
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

import psutil

from support.processes import TESTS, deepspeed_launcher, start, torchrun

ROUTES = ("checkpoint", "load")
_TIMEOUT = 180


class Ranks:
    def __init__(self, size):
        self.size, self._process = size, None

    def run(self, function, *args, **kwargs):
        outcomes = self._call(function, args, kwargs)
        for rank, (_, _, trace) in enumerate(outcomes):
            assert trace is None, f"rank {rank}:\n{trace}"
        return [result for result, _, _ in outcomes]

    def refusal(self, function, *args, **kwargs):
        """The ShardprepError's message, which every rank must raise alike."""
        outcomes = self._call(function, args, kwargs)
        messages = {message for _, message, _ in outcomes}
        assert len(messages) == 1 and None not in messages, outcomes
        return messages.pop()

    def close(self):
        if self._process:
            for connection in self._connections:
                connection.close()
            # DeepSpeed's launcher would leave a rank that hangs behind.
            for process in psutil.Process(self._process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.terminate()
            self._process.wait()
            self._process = None

    def _call(self, function, args, kwargs):
        if not self._process:
            self._start()
        try:
            for connection in self._connections:
                connection.send_bytes(pickle.dumps((function, args, kwargs)))
            outcomes = []
            for connection in self._connections:
                assert connection.poll(_TIMEOUT), f"a rank hangs; so far {outcomes}"
                outcomes.append(pickle.loads(connection.recv_bytes()))
            return outcomes
        except BaseException:
            self.close()
            print(self._log.read_text()[-4000:])
            raise

    def _start(self):
        folder = Path(tempfile.mkdtemp())
        self._log = folder / "log"
        # Both launchers get used. DeepSpeed's won't start more ranks than there are GPUs.
        on_cpu = not Path("/dev/nvidiactl").exists()
        launcher = deepspeed_launcher if self.size == 2 and on_cpu else torchrun
        with socket.socket(socket.AF_UNIX) as server, self._log.open("w") as log:
            server.bind(str(folder / "socket"))
            server.listen()
            server.settimeout(_TIMEOUT)
            module = "--module" if launcher is deepspeed_launcher else "-m"
            command = [*launcher(self.size), module, "support.ranks", folder / "socket"]
            self._process = start(command, stdout=log, stderr=log)
            connections = [Connection(server.accept()[0].detach()) for _ in range(self.size)]
        self._connections = sorted(connections, key=Connection.recv)


def load_engine(route, shards, **options):
    import deepspeed

    import shardprep

    if route == "load":
        return shardprep.load(shards, **options)
    shards = shardprep.Shards(shards, **options)
    return deepspeed.init_inference(
        shards.empty_model(), checkpoint=shards.checkpoint, **shards.options
    )


def outputs_of(route, shards, generate=True, **options):
    from support.models import logits_of, tokens_of

    model = load_engine(route, shards, **options).module
    return logits_of(model), tokens_of(model) if generate else None


def rank():
    import torch.distributed as dist

    return dist.get_rank() if dist.is_initialized() else 0


def float16_allowed():
    """For loading only: DeepSpeed refuses float16 on a CPU that can't compute in it."""
    import deepspeed

    accelerator = type(deepspeed.get_accelerator())
    return mock.patch.object(accelerator, "is_fp16_supported", return_value=True)


def share_the_gpu():
    """NCCL refuses several ranks on one card, unless it takes them for separate hosts."""
    import torch

    torch.backends.cudnn.allow_tf32 = False  # as exact as the CPU, which gives the expected values
    if 0 < torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
        host = f"host-of-{os.getpid()}"
        os.environ.update(NCCL_HOSTID=host, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def _serve(address):
    gc.disable()  # collections would slow the imports
    sys.path += map(str, TESTS.glob("*/"))  # as pytest does, to import each test file by its name
    share_the_gpu()
    from shardprep import ShardprepError, Shards  # noqa: F401 (loads the runtime)

    with socket.socket(socket.AF_UNIX) as client:
        client.connect(address)
        connection = Connection(client.detach())
    connection.send(int(os.environ["RANK"]))
    gc.enable()
    while True:
        try:
            function, args, kwargs = pickle.loads(connection.recv_bytes())
        except EOFError:
            return
        try:
            outcome = function(*args, **kwargs), None, None
        except Exception as error:
            message = str(error) if isinstance(error, ShardprepError) else None
            outcome = None, message, traceback.format_exc()
        connection.send_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    _serve(sys.argv[-1])
