"""`split --ray` on one node and on four, each behind a proxy that caps what it can read.

The cap stands for a node's network card. Each is run once: the cap fixes its time.
"""

import os
import re
from contextlib import ExitStack, closing

import transformers

from benchmarks import buckets, measure, models

# isort: split
from support.proxy import Proxy
from support.ray_cluster import RayCluster
from support.stores import environment_for

_BYTES_PER_SECOND = 7 * 10**6
_NODES = {"one node": 1, "four nodes": 4}


def _seconds(server, source, nodes):
    with ExitStack() as stack:
        driver, *others = (
            environment_for(stack.enter_context(closing(Proxy(server.port, _BYTES_PER_SECOND))).url)
            for _ in range(1 + nodes)
        )
        cluster = stack.enter_context(closing(RayCluster(others)))
        settings = [f"{name}={value}" for name, value in (cluster.environment | driver).items()]
        split = ["split", "--model", source, "--output", output := server.new_bucket(), "--tp", 2]
        split += ["--max-part-size", "14MB", "--ray", cluster.address]  # a layer in each part
        os.sync()
        seconds, _ = measure.timed(["env", *settings, *measure.SHARDPREP, *split])
    measure.timed([*measure.SHARDPREP, "verify", output, "--source", source])
    return seconds


def main(options):
    layers = options.layers or 32
    sizes = {"hidden_size": 1024, "ffn_dim": 4096, "vocab_size": 256, "num_attention_heads": 16}
    config = transformers.OPTConfig(
        num_hidden_layers=layers, max_position_embeddings=256, dtype="float16", **sizes
    )
    model = models.generate(options.work / f"narrow-opt-{layers}", config)
    with buckets.serving(model, options.work) as (server, source):
        rows = [
            [label, f"{_seconds(server, source, nodes):.1f}"]
            for label, nodes in _NODES.items()
            if re.search(options.only, label)
        ]
    size, cap = measure.size_of(model) / 1e6, _BYTES_PER_SECOND / 1e6
    measure.print_table(f"{size:.0f} MB, at {cap:.0f} MB/s for each node", ["", "Seconds"], rows)
