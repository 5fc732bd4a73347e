"""Measure shardprep beside its peers, on models that this generates.

python scripts/benchmark.py split WORK     splitting, verifying and merging, against cp
python scripts/benchmark.py scale WORK     memory at 2.5 and 25 GB; planning 100,000 tensors
python scripts/benchmark.py peers WORK     other ways to make per-rank files
python scripts/benchmark.py cast WORK      host memory while four CPU ranks load with a cast
python scripts/benchmark.py load WORK      loading and decoding on a GPU
python scripts/benchmark.py first_token WORK   from torchrun to the first token, on a GPU
python scripts/benchmark.py decode WORK    each later token, with and without a CUDA graph
python scripts/benchmark.py kernels WORK   products with packed weights, on a GPU
python scripts/benchmark.py packed WORK    the room that quantized shards take, on disk and on a GPU
python scripts/benchmark.py serve WORK     the server on a GPU, against `transformers serve`
python scripts/benchmark.py stores WORK    a split between buckets, against the client's own copy
python scripts/benchmark.py cluster WORK   split --ray on four capped nodes, against one
python scripts/benchmark.py zero WORK      merging a ZeRO-3 checkpoint, against zero_to_fp32.py

WORK is a folder on the disk to measure. Generated models stay there for the next run.
"""

import argparse
import re
from importlib import import_module
from pathlib import Path

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", choices=re.findall(r"benchmark\.py (\w+)", __doc__))
    parser.add_argument("work", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--layers", type=int, help="the model's depth; each suite has a default")
    parser.add_argument("--only", default="", help="a pattern for the contenders to run")
    options = parser.parse_args()
    options.work = options.work.absolute()
    options.work.mkdir(parents=True, exist_ok=True)
    import_module(f"bench.{options.suite}").main(options)
