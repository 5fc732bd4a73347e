"""Shards that DeepSpeed's fused kernels load by themselves, with no shardprep."""

from collections.abc import Sequence
from pathlib import Path

from shardprep.base.dtypes import NAMES
from shardprep.base.errors import ShardprepError
from shardprep.base.json_files import dump_object
from shardprep.geometry.plan import Plan
from shardprep.layouts.deepspeed import DEEPSPEED_FIELDS, DEEPSPEED_JSON, as_arguments, launch_line
from shardprep.layouts.kernel_tensors import for_kernels
from shardprep.layouts.layout import RANK_FILE, Contents, ShardLayout, Usage

KERNEL_TRANSFORMERS = "4.43.4"


class Kernel(ShardLayout):
    name, options = "kernel", ("kernel", "safetensors")
    _torch = " and torch 2.13 or later"

    def arrange(self, contents: Contents, tp: int) -> Contents:
        return for_kernels(super().arrange(contents, tp), tp)

    def allowed_tp(self, contents: Contents) -> Sequence[int]:
        for_kernels(contents, 1)
        heads = contents.blueprint.largest_tp
        return [tp for tp in range(1, heads + 1) if heads % tp == 0]

    def extra_files(self, plan: Plan) -> dict[str, bytes]:
        files = {"non_tp": [], "tp": self.file_names(plan)}
        fields = {"parallelization": "tp", "tp_size": plan.tp, "checkpoints": files}
        return {DEEPSPEED_JSON: dump_object(DEEPSPEED_FIELDS | fields)}

    def check_readable(self, label: str, origin: str) -> None:
        raise ShardprepError(
            f"{label} is in the kernel layout, which only DeepSpeed's kernels read. "
            f"Start from its source, {origin}."
        )

    def check_loadable(self, label: str) -> None:
        raise ShardprepError(
            f"{label} is in the kernel layout, which DeepSpeed loads by itself with "
            "replace_with_kernel_inject=True. For shardprep.load, split without --layout kernel."
        )

    def usage(
        self, tp: int, dtype: str, address: str, on_hub: bool = False, revision: str | None = None
    ) -> Usage:
        where = as_arguments(address, revision)
        download = "from huggingface_hub import snapshot_download\n" if on_hub else ""
        script = f"""\
import deepspeed
import torch
{download}from transformers import AutoConfig, AutoModelForCausalLM

folder, dtype = {f"snapshot_download({where})" if on_hub else where}, torch.{NAMES[dtype]}
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), torch_dtype=dtype)
engine = deepspeed.init_inference(
    model.eval(),
    checkpoint=f"{{folder}}/{DEEPSPEED_JSON}",
    base_dir=folder,
    tensor_parallel={{"tp_size": {tp}}},
    dtype=dtype,
    replace_with_kernel_inject=True,
)
engine.module.to(dtype)  # DeepSpeed rebuilds the output head in float32
"""
        needs = f"It needs transformers=={KERNEL_TRANSFORMERS}{self._torch}, and no shardprep."
        return Usage(f"{launch_line(tp)} {needs}", script)


class KernelPt(Kernel):
    """For a torch too old to load safetensors."""

    name, options, needs = "kernel-pt", ("kernel", "pt"), ("torch", "safetensors")
    pattern, has_digest, is_repacked, _torch = RANK_FILE + ".pt", False, True, ""

    def repack(self, written: Path, final: Path) -> None:
        """The part is mapped, not read, so at most this one is resident."""
        import torch
        from safetensors.torch import load_file

        with final.open("wb") as file:
            torch.save(load_file(written), file)


KERNEL, KERNEL_PT = Kernel(), KernelPt()
