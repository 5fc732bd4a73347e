"""Measure shardprep beside its peers, on models that this generates.

python -m benchmarks split WORK     splitting, verifying and merging, against cp
python -m benchmarks scale WORK     memory at 2.5 and 25 GB; planning 100,000 tensors
python -m benchmarks peers WORK     other ways to make per-rank files
python -m benchmarks cast WORK      host memory while four ranks load with a cast
python -m benchmarks load WORK      loading shards and checkpoints on a GPU
python -m benchmarks capped WORK    the cast on a GPU, in half as much memory as the model
python -m benchmarks in_vllm WORK   vLLM's loaders on a GPU, from a disk and from a bucket
python -m benchmarks compress WORK  split --compress: the split, and loads on a GPU
python -m benchmarks first_token WORK   from torchrun to the first token, on a GPU
python -m benchmarks decode WORK    each later token, with and without a CUDA graph
python -m benchmarks kernels WORK   products with packed weights, on a GPU
python -m benchmarks packed WORK    the room that quantized shards take, on disk and on a GPU
python -m benchmarks serve WORK     the server on a GPU, against vLLM's
python -m benchmarks stores WORK    a split between buckets, against the client's own copy
python -m benchmarks cluster WORK   split --ray on four capped nodes, against one
python -m benchmarks zero WORK      merging a ZeRO-3 checkpoint, against zero_to_fp32.py
python -m benchmarks verl WORK      memory while merging and splitting verl's files

WORK is a folder on the disk to measure. Generated models stay there for the next run.
"""

import argparse
import re
import sys
from importlib import import_module
from pathlib import Path

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suite", choices=re.findall(r"-m benchmarks (\w+)", __doc__))
    parser.add_argument("work", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--layers", type=int, help="the model's depth; each suite has a default")
    parser.add_argument("--only", default="", help="a pattern for the contenders to run")
    parser.add_argument(
        "--trained",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="in_vllm and compress: the model, or a folder, whose values fill the dense one",
    )
    parser.add_argument("--vllm", default=sys.executable, help="serve: a Python that has vLLM")
    parser.add_argument("--older", type=Path, help="serve: another checkout, to run beside this")
    options = parser.parse_args()
    options.work = options.work.absolute()
    options.work.mkdir(parents=True, exist_ok=True)
    import_module(f"benchmarks.{options.suite}").main(options)
