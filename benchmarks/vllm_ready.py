"""From `vllm serve` to its first answer, on one GPU and a cold disk."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

from benchmarks.measure import print_progress, print_table, set_cache

_SERVE = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve"]
# CUDA graphs without torch.compile, whose first run would take longer than all the rest.
_OPTIONS = ["--compilation-config", '{"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}']
_OPTIONS += ["--max-model-len", "2048", "--host", "127.0.0.1"]
_REQUEST = {"prompt": list(range(5, 21)), "temperature": 0, "return_token_ids": True}


def report(title, contenders):
    results = {}
    for label, arguments in contenders.items():
        results[label] = first_answer(arguments)
        print_progress("cold", label, *results[label][:2])
    if len({str(tokens) for *_, tokens in results.values()}) > 1:
        sys.exit(f"The servers' answers differ: {results}")
    rows = [
        [label, f"{weights:.1f}", f"{all_:.1f}"] for label, (weights, all_, _) in results.items()
    ]
    print_table(f"{title}, `vllm serve` at tp=1, cold", ["", "weights, s", "first answer, s"], rows)


def first_answer(arguments, *more):
    """The seconds that vLLM logs for the model, those until the answer, and its tokens."""
    set_cache(Path(arguments[0]), "cold")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions",
        json.dumps(_REQUEST).encode(),
        {"Content-Type": "application/json"},
    )
    command, started = [*_SERVE, *arguments, *_OPTIONS, *more, "--port", str(port)], time.time()
    with tempfile.NamedTemporaryFile() as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        try:
            while server.poll() is None and not _listens(port):
                time.sleep(0.1)
            if server.poll() is not None:
                sys.exit(f"{command} failed:\n{Path(log.name).read_text()}")
            with urllib.request.urlopen(request) as answer:
                tokens = json.load(answer)["choices"][0]["token_ids"]
            seconds = time.time() - started
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()
        logged = re.search(r"Model loading took .* and ([\d.]+) s", Path(log.name).read_text())
    return float(logged[1]), seconds, tokens


def _listens(port):
    with socket.socket() as client:
        return not client.connect_ex(("127.0.0.1", port))
