"""The lines that load a shard folder, for the end of a split and for the model card."""

from shardprep.base.dtypes import NAMES
from shardprep.layouts.layout import DEEPSPEED_JSON, DEFAULT, KERNEL
from shardprep.shards.manifest import Manifest

KERNEL_TRANSFORMERS = "4.43.4"


def launch_line(manifest: Manifest) -> str:
    line = f"Start it with `deepspeed --num_gpus {manifest.plan.tp} script.py`"
    if manifest.plan.layout is DEFAULT:
        return f"{line}."
    torch = " and torch 2.13 or later" if manifest.plan.layout is KERNEL else ""
    return f"{line}. It needs transformers=={KERNEL_TRANSFORMERS}{torch}, and no shardprep."


def loading_script(
    manifest: Manifest, location: str, on_hub: bool = False, revision: str | None = None
) -> str:
    """Defines `engine`. Names enter only as Python literals."""
    where = repr(location) + (f", revision={revision!r}" if revision else "")
    if manifest.plan.layout is DEFAULT:
        return f"""\
import deepspeed
import shardprep

shards = shardprep.Shards({where})
engine = deepspeed.init_inference(
    shards.empty_model(), checkpoint=shards.checkpoint, **shards.options
)
"""
    download = "from huggingface_hub import snapshot_download\n" if on_hub else ""
    return f"""\
import deepspeed
import torch
{download}from transformers import AutoConfig, AutoModelForCausalLM

folder, dtype = {f"snapshot_download({where})" if on_hub else where}, torch.{NAMES[manifest.dtype]}
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), torch_dtype=dtype)
engine = deepspeed.init_inference(
    model.eval(),
    checkpoint=f"{{folder}}/{DEEPSPEED_JSON}",
    base_dir=folder,
    tensor_parallel={{"tp_size": {manifest.plan.tp}}},
    dtype=dtype,
    replace_with_kernel_inject=True,
)
engine.module.to(dtype)  # DeepSpeed rebuilds the output head in float32
"""
