"""`shardprep generate`."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

from shardprep.base.errors import ShardprepError, UsageError, explaining_os_errors, missing_extra
from shardprep.base.file_names import MANIFEST
from shardprep.shards.parsing import read_manifest
from shardprep.storage.addresses import StrPath
from shardprep.storage.opening import open_location


@explaining_os_errors()
def generate(
    shards: StrPath,
    prompt: str,
    *,
    max_new_tokens: int = 128,
    raw: bool = False,
    revision: str | None = None,
) -> str:
    """Start one DeepSpeed process for each rank, and return the model's answer to `prompt`.

    The prompt goes through the tokenizer's chat template, if there is one, unless `raw`.
    """
    if max_new_tokens < 1:
        raise UsageError("--max-new-tokens must be at least 1.")
    if re.search("[\ud800-\udfff]", prompt):  # how Python keeps bytes that it could not decode
        raise UsageError(
            "The prompt is not UTF-8 text. Convert it, as with `iconv -f latin1 -t utf-8`."
        )
    for module in ("torch", "transformers", "deepspeed"):
        if find_spec(module) is None:
            raise missing_extra(module)
    tp = read_manifest(open_location(shards, (MANIFEST,), revision)).plan.tp
    request = {
        "shards": os.fspath(shards),
        "revision": revision,
        "prompt": prompt,
        "max_new_tokens": max_new_tokens,
        "raw": raw,
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "request.json").write_text(json.dumps(request))
        status = _run_ranks(tp, folder)
        results = [json.loads(path.read_bytes()) for path in sorted(folder.glob("result-*.json"))]
    for result in results:
        if "error" in result:
            raise ShardprepError(result["error"])
    if len(results) < tp:
        cause = "The system ran out of memory: use a larger machine." if status == -9 else ""
        raise ShardprepError(
            f"A rank ended with status {status}. {cause or 'Its output is above.'}"
        )
    return str(results[0]["text"])


def _run_ranks(tp: int, folder: Path) -> int:
    """The status of the first rank to fail, or 0. No rank outlives this call."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {
        "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // tp)),
        "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1],  # loopback
        "TRANSFORMERS_VERBOSITY": "error",
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(tp),
        "LOCAL_WORLD_SIZE": str(tp),
    }
    # -P keeps the current folder, which may be a downloaded model, off the import path.
    command = [sys.executable, "-P", "-m", "shardprep.runtime.generate_rank", str(folder)]
    ranks: list[subprocess.Popen[bytes]] = []
    try:
        for rank in map(str, range(tp)):
            ranks.append(
                subprocess.Popen(
                    command,
                    env=environment | {"RANK": rank, "LOCAL_RANK": rank},
                    stdin=subprocess.PIPE,  # closes when this process ends, however it ends
                    stdout=subprocess.DEVNULL,  # DeepSpeed's log
                    process_group=0,  # Ctrl-C is for this process, which then ends them quietly
                )
            )
        while True:
            statuses = [process.poll() for process in ranks]
            if any(statuses) or None not in statuses:
                return next(filter(None, statuses), 0)
            time.sleep(0.05)
    finally:
        for process in ranks:
            process.kill()
            process.communicate()
