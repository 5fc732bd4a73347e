"""SGLang's compressed-tensors, with the choice of layers left to the shards."""

from typing import Any

import torch
from sglang.srt.distributed.utils import get_group_rank_size
from sglang.srt.layers import moe
from sglang.srt.layers.linear import ColumnParallelLinear, LinearBase, RowParallelLinear
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from sglang.srt.model_loader.utils import get_model_architecture
from sglang.srt.utils import get_device_capability, is_cuda

from shardprep.engines.packing import PackedLayers, settings
from shardprep.launch.eight_bits import SGLANG

# Not every class declares these, though all that are known to take codes fuse them.
_FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


def objection(model_config: Any) -> str | None:
    """Why none of this model's layers can be packed."""
    if model_config.is_draft_model:
        return "they are a draft's"
    if model_config.quantization:
        return "it was given a quantization of its own to apply to them"
    if not (is_cuda() and get_device_capability() >= (8, 0)):
        return "its 8-bit kernels need an NVIDIA GPU, from Ampere on"
    if model_config.dtype not in (torch.float16, torch.bfloat16):
        return "its 8-bit kernels need --dtype float16 or bfloat16"
    declared = model_config.hf_config.architectures[0]
    return SGLANG.class_objection(declared, get_model_architecture(model_config)[1])


class SglangCodesConfig(CompressedTensorsConfig):  # type: ignore[misc]
    packing: PackedLayers

    @classmethod
    def of(cls, packing: PackedLayers) -> "SglangCodesConfig":
        config: SglangCodesConfig = cls.from_config(settings(packing.quantize))
        config.packing = packing
        return config

    def get_scheme_dict(
        self, layer: Any, layer_name: str | None = None, matched_target: str | None = None
    ) -> dict[str, Any] | None:
        if isinstance(layer, FusedMoE):
            misfit = _misfit(layer, self.packing.quantize)
        elif isinstance(layer, LinearBase):
            _, ranks = get_group_rank_size(layer.tp_group)
            outputs = layer.output_size // (ranks if isinstance(layer, ColumnParallelLinear) else 1)
            inputs = layer.input_size // (ranks if isinstance(layer, RowParallelLinear) else 1)
            misfit = SGLANG.linear_misfit(outputs, inputs)
        else:
            return None
        if not self.packing.takes(layer, layer_name or "", _FUSED, misfit):
            return None
        # SGLang then refuses an update before it changes anything.
        layer._derived_weight_cache_error = (
            "SGLang can't update weights that it has repacked. Start it with "
            """--model-loader-extra-config '{"packed": false}'."""
        )
        return self.target_scheme_map["Linear"]  # type: ignore[no-any-return]


def _misfit(experts: Any, quantize: str) -> str | None:
    runner = moe.get_moe_runner_backend()
    if not ((runner.is_auto() or runner.is_marlin()) and moe.get_moe_a2a_backend().is_none()):
        return "Marlin does not fit this --moe-runner-backend or --moe-a2a-backend"
    sizes = experts.hidden_size, experts.intermediate_size_per_partition
    return SGLANG.experts_misfit(quantize, *sizes)
