"""Memory against the model's size, and planning against the count of tensors."""

import json
import math
import os
import shutil

import transformers

from benchmarks import models
from benchmarks.measure import SHARDPREP, print_table, size_of, timed
from shardprep import families
from shardprep.geometry.axes import shape_of


def headers_only(folder, layers):
    """DeepSeek-V3 with 256 experts a layer, as a sparse file: a real header and no data."""
    config = transformers.DeepseekV3Config(num_hidden_layers=layers, dtype="bfloat16")
    header, end = {}, 0
    for name, weight in families.describe(config.to_dict()).weights.items():
        start, end = end, end + 2 * math.prod(shape := shape_of(weight.axes))
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    config.save_pretrained(folder)
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(folder / "model.safetensors", 8 + len(text) + end)
    return len(header)


def main(options):
    rows, folder, output = [], options.work / "scale", options.work / "output"
    for layers in (36, 68, 133, 263):
        count = headers_only(folder, layers)
        seconds, memory = timed([*SHARDPREP, "plan", "--model", folder])
        rows.append([f"{count:,}", f"{seconds:.1f}", f"{memory:.0f}"])
        shutil.rmtree(folder)
    print_table("plan, for every tp from 1 to 128", ["tensors", "seconds", "peak MB"], rows)

    rows = []
    models.generate(folder, models.narrow_kimi_k2(), encode=models.as_nvfp4)
    for command in (["plan"], ["split", "--output", output]):
        seconds, memory = timed([*SHARDPREP, *command, "--model", folder, "--tp", 8])
        rows.append([command[0], f"{seconds:.1f}", f"{memory:.0f}"])
    print_table("280,000 tensors of NVFP4, tp=8", ["", "seconds", "peak MB"], rows)
    shutil.rmtree(folder)
    shutil.rmtree(output)

    rows = []
    for layers in (3, options.layers or 40):
        models.generate(folder, models.opt_13b(layers), form="bin")
        seconds, memory = timed(
            [*SHARDPREP, "split", "--model", folder, "--tp", 4, "--output", output]
        )
        rows.append([f"{size_of(folder) / 1e9:.1f}", f"{seconds:.1f}", f"{memory:.0f}"])
        shutil.rmtree(folder)
        shutil.rmtree(output)
    print_table("split from .bin, tp=4", ["GB", "seconds", "peak MB"], rows)

    gpt2 = ["split", "--model", "openai-community/gpt2", "--tp", 4, "--output", output]
    _, memory = timed(["env", f"HF_HUB_CACHE={folder}", *SHARDPREP, *gpt2])
    print(
        f"\nStreaming GPT-2 from the Hub: peak {memory:.0f} MB, {size_of(folder):,} bytes cached."
    )
    shutil.rmtree(folder)
    shutil.rmtree(output)
