"""Worlds of ranks that are forked from one import. The server's tests kill them."""

import json
import sys

import pytest

from support.processes import run

SCRIPT = """
import json, os, sys, time
from shardprep.parallel.ranks import forking
import psutil, torch, torch.distributed as dist
from shardprep import ShardprepError

def rank(value):
    if value == "refuse":
        raise ShardprepError("No.")
    if value == "die":
        os._exit(7)
    if value == "hang":
        time.sleep(600)
    total = torch.tensor(1 / value)
    dist.all_reduce(total)
    hosts = {c.laddr.ip for c in psutil.Process().connections() if c.status == "LISTEN"}
    return total.item(), os.environ["LOCAL_RANK"], sorted(hosts)

def outcome(world):
    try:
        return world.wait()
    except ShardprepError as error:
        return str(error)

if __name__ == "__main__":
    forking.use_the_cpu()
    if sys.argv[1] == "spawn":
        torch.cuda.is_initialized = lambda: True
    with forking.launch(rank, json.loads(sys.argv[2])) as worlds:
        print(json.dumps([outcome(world) for world in worlds]))
        assert not any(psutil.pid_exists(pid) for world in worlds for pid in world.pids)
"""


def outcomes(folder, method, arguments):
    (folder / "script.py").write_text(SCRIPT)
    result = run([sys.executable, folder / "script.py", method, json.dumps(arguments)])
    return json.loads(result.stdout), result.stderr


@pytest.mark.oldest
@pytest.mark.slow
def test_each_world_has_its_own_fate(tmp_path):
    arguments = [["hang", "die"], [1, 2], ["refuse", "hang"], ["hang", 0], [4, 4]]
    (died, first, refused, crashed, second), log = outcomes(tmp_path, "fork", arguments)
    assert first == [[1.5, "2", ["127.0.0.1"]], [1.5, "3", ["127.0.0.1"]]]
    assert second == [[0.5, "8", ["127.0.0.1"]], [0.5, "9", ["127.0.0.1"]]]
    assert died.startswith("Rank 1 ended with status 7.")
    assert refused == "No."
    assert crashed.startswith("Rank 1 failed") and "ZeroDivisionError" in log


@pytest.mark.slow
def test_ranks_start_afresh_once_cuda_has_started(tmp_path):
    assert outcomes(tmp_path, "spawn", [[2]])[0] == [[[0.5, "0", ["127.0.0.1"]]]]
