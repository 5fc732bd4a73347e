"""`split --ray` on a cluster whose first worker comes later, as an autoscaler's does."""

from contextlib import closing

from support.models import folder_bytes
from support.processes import SHARDPREP, finish, start
from support.ray_cluster import RayCluster


def test_a_worker_with_one_cpu_is_enough(tiny, tiny_shards, tmp_path):
    with closing(RayCluster([{}], head_cpus=0)) as cluster:
        options = ["--model", tiny("llama"), "--tp", 2, "--output", tmp_path / "shards"]
        split = start(
            [*SHARDPREP, "split", *options, "--ray", cluster.address], cluster.environment
        )
        assert any("has no CPUs yet" in line for line in split.stderr)
        cluster.add_worker({})
        finish(split)
    assert folder_bytes(tmp_path / "shards") == folder_bytes(tiny_shards("llama", 2))
