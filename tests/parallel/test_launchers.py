"""Ranks find each other, and their GPUs, under every launcher."""

import os
import shutil
import socket
import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch
import transformers

import shardprep
from support.models import plain_model, save_tokenizer
from support.processes import MPIRUN_OPTIONS, ROOT, deepspeed_launcher, finish, run, start

SERVE = ROOT / "examples/serve.py"
two_devices = pytest.mark.skipif(
    torch.cuda.device_count() == 1, reason="each rank needs its own GPU"
)


@pytest.fixture(scope="module")
def served(tiny, tmp_path_factory):
    """Shards, and the line that the example scripts print for "w5 w6"."""
    source = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("launched") / "model")
    save_tokenizer(source)
    tokens = plain_model(source).generate(torch.tensor([[5, 6]]), max_new_tokens=32)
    text = transformers.AutoTokenizer.from_pretrained(source).decode(tokens[0])
    return shardprep.split(source, 2, source.parent / "shards"), text


@two_devices
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
@pytest.mark.slow
def test_mpirun_as_deepspeed_starts_it(served, tmp_path):
    """DeepSpeed passes on none of its own variables, so this is as plain `mpirun -n 2`."""
    (tmp_path / "hosts").write_text("localhost slots=2\n")
    options = ["--launcher", "openmpi", "--hostfile", tmp_path / "hosts", "--force_multi"]
    options += ["--no_ssh_check", "--master_addr", "127.0.0.1"]
    options += [f"--launcher_args={' '.join(MPIRUN_OPTIONS)}"]
    runner = [sys.executable, "-m", "deepspeed.launcher.runner", *options]
    assert run([*runner, SERVE, served[0], "w5 w6"]).stdout.count(served[1]) == 1


@two_devices
def test_requests_under_deepspeeds_own_launcher(served):
    command = [*deepspeed_launcher(2), ROOT / "examples/serve_requests.py", served[0]]
    assert served[1] in run(command, input="w5 w6\n").stdout.splitlines()


def srun(rank, node, local, tasks="2(x2),1", nodes="gpu[07-08],big", size=5, step=0):
    return {
        "SLURM_JOB_ID": os.getpid(),
        "SLURM_NTASKS": size,
        "SLURM_PROCID": rank,
        "SLURM_LOCALID": local,
        "SLURM_NODEID": node,
        "SLURM_STEP_ID": step,
        "SLURM_STEP_NUM_TASKS": size,
        "SLURM_STEP_NODELIST": nodes,
        "SLURM_STEP_TASKS_PER_NODE": tasks,
    }


def mpirun(rank, local, local_size, address="10.1.2.3"):
    places = {"RANK": rank, "SIZE": 4, "LOCAL_RANK": local, "LOCAL_SIZE": local_size}
    daemon = {"OMPI_MCA_orte_hnp_uri": f"77.0;tcp://{address},172.17.0.1:4321"} if address else {}
    return {f"OMPI_COMM_WORLD_{key}": value for key, value in places.items()} | daemon


@two_devices
@pytest.mark.slow
def test_two_nodes_with_the_variables_of_srun(served):
    nodes = {"tasks": "1(x2)", "nodes": "127.0.0.[1-2]", "size": 2}
    command = [sys.executable, SERVE, served[0], "w5 w6"]
    tasks = [start(command, env=srun(rank, rank, 0, **nodes)) for rank in range(2)]
    assert [finish(task).stdout.count(served[1]) for task in tasks] == [1, 0]


@pytest.fixture
def variables_under(monkeypatch):
    from shardprep.base.launch import find_launch

    def read(given):
        with monkeypatch.context() as patch:
            for name, value in given.items():
                patch.setenv(name, str(value))
            return (launch := find_launch()) and launch.variables()

    return read


MPICH = {"PMI_RANK": 1, "PMI_SIZE": 2, "MPI_LOCALRANKID": 1, "MPI_LOCALNRANKS": 2}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (srun(3, 1, 1), "3 5 1 2 gpu07"),
        (srun(4, 2, 0, nodes="r[1-2]n[008,010]"), "4 5 0 1 r1n008"),
        (srun(0, 0, 0, tasks="5", nodes="gpu07"), "0 5 0 5 127.0.0.1"),
        (srun(3, 1, 1) | {"MASTER_ADDR": "head", "LOCAL_RANK": 0}, "3 5 0 2 head"),
        (mpirun(3, 3, 4), "3 4 3 4 127.0.0.1"),
        (mpirun(3, 1, 2), "3 4 1 2 10.1.2.3"),
        (mpirun(0, 0, 2, "127.0.0.1"), "0 4 0 2 127.0.0.1"),
        (mpirun(3, 1, 2, None) | {"MASTER_ADDR": "head"}, "3 4 1 2 head"),
        (srun(1, 1, 0) | mpirun(3, 1, 2), "3 4 1 2 10.1.2.3"),
        (MPICH, "1 2 1 2 127.0.0.1"),
    ],
)
def test_rank_size_local_rank_local_size_and_address(given, expected, variables_under):
    assert list(variables_under(given).values())[:5] == expected.split()


def test_each_launch_has_a_port_of_its_own(variables_under):
    launches = [srun(1, 0, 1), srun(4, 2, 0), srun(1, 0, 1, step=1)]
    launches += [srun(1, 0, 1) | {"MASTER_PORT": 1234}]
    ports = [variables_under(given | {"SLURM_JOB_ID": 7})["MASTER_PORT"] for given in launches]
    assert ports[0] == ports[1] != ports[2] and ports[3] == "1234"


def test_a_batch_script_or_a_shell_is_one_process(variables_under):
    batch = {name: value for name, value in srun(0, 0, 0).items() if "STEP" not in name}
    shells = [srun(0, 0, 0, step=0xFFFFFFFA), srun(0, 0, 0) | {"SLURM_PTY_PORT": 1}]
    assert list(map(variables_under, [batch, *shells])) == [None] * 3


@pytest.mark.parametrize("given", [mpirun(3, 1, 2, None), mpirun(0, 0, 2, "203.0.113.1")])
def test_an_unknown_master_is_asked_for(given, variables_under):
    with pytest.raises(shardprep.ShardprepError, match="-x MASTER_ADDR=HOST"):
        variables_under(given)


def test_a_port_in_use(monkeypatch):
    from shardprep.parallel.ranks import world

    with socket.create_server(("127.0.0.1", 0)) as taken:
        place = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1"}
        for name, value in (place | {"MASTER_PORT": taken.getsockname()[1]}).items():
            monkeypatch.setenv(name, str(value))
        with pytest.raises(shardprep.ShardprepError, match="MASTER_PORT to a free port"):
            world._make_group("gloo")


def timeouts_of_a_replica(folder, hours):
    import torch.distributed as dist

    from shardprep.parallel.ranks import world

    def timeout_of(group):
        return group._get_backend(group._device_types[0]).options._timeout

    shardprep.Shards(folder)
    usual = timeout_of(dist.group.WORLD)
    dist.distributed_c10d._set_pg_timeout(timedelta(hours=hours))
    try:
        with mock.patch.object(world, "_world_of", world.World):  # as on a first load
            shards = shardprep.Shards(folder)
    finally:
        dist.distributed_c10d._set_pg_timeout(usual)
    groups = shards.group, shards._group.control
    return [round(timeout_of(group) / timedelta(minutes=1)) for group in groups]


@pytest.mark.gpu
def test_replicas_inherit_the_scripts_timeout(ranks, tiny_shards):
    timeouts = ranks(4).run(timeouts_of_a_replica, tiny_shards("llama", 2), 5)
    assert timeouts == [[300, 300]] * 4


@pytest.mark.parametrize(
    ("seats", "expected"),
    [
        ([(0, 0, "AB"), (1, 0, "AB")], [0, 1]),
        ([(0, 0, "A"), (1, 0, "B")], [0, 0]),  # srun --gpus-per-task=1
        ([(0, 2, "ABCD"), (1, 3, "ABCD")], [2, 3]),  # the script called set_device
        ([(0, 1, "AB"), (1, 0, "AB")], [1, 0]),
        ([(0, 0, "AB"), (1, 0, "AB"), (0, 0, "CD"), (1, 0, "CD")], [0, 1, 0, 1]),
    ],
)
def test_which_gpu_each_rank_takes(seats, expected):
    from shardprep.parallel.ranks.devices import Seat, choose_gpus

    assert choose_gpus([Seat(*seat) for seat in seats], exclusive=True) == expected


def test_more_ranks_than_gpus():
    from shardprep.parallel.ranks.devices import Seat, choose_gpus

    seats = [Seat(local_rank, 0, ["A", "B"]) for local_rank in range(3)]
    with pytest.raises(shardprep.ShardprepError, match="local rank 2, but its machine has 2 GPUs"):
        choose_gpus(seats, exclusive=True)
    assert choose_gpus(seats, exclusive=False) == [0, 1, 0]  # in the script's own gloo group
