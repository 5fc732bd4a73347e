"""vLLM's compressed-tensors, with the choice of layers left to the shards."""

from collections.abc import Callable
from functools import wraps
from types import MethodType
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
from vllm.model_executor.model_loader.utils import get_model_architecture
from vllm.platforms import current_platform

from shardprep.base.errors import ShardprepError
from shardprep.engines.packing import PackedLayers, packed_layers, settings
from shardprep.launch.eight_bits import VLLM

# FP8 experts exist only as W8A8, but Marlin runs those with the activations unrounded.
_BY_TOKEN = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}


def objection(vllm_config: Any, model_config: Any) -> str | None:
    """Why none of this model's layers can be packed."""
    if model_config is not vllm_config.model_config:
        return "they are a draft's"
    if vllm_config.quant_config:
        return "it was given a quantization of its own to apply to them"
    if not (current_platform.is_cuda() and current_platform.has_device_capability(80)):
        return "its 8-bit kernels need an NVIDIA GPU, from Ampere on"
    if model_config.dtype not in (torch.float16, torch.bfloat16):
        return "its 8-bit kernels need --dtype float16 or bfloat16"
    if envs.VLLM_BATCH_INVARIANT:
        return "its 8-bit kernels are not batch invariant"
    built_as = get_model_architecture(model_config)[1]  # which may be transformers' own class
    return VLLM.class_objection(*model_config.architectures[:1], built_as)


class VllmCodesConfig(CompressedTensorsConfig):  # type: ignore[misc]
    packing: PackedLayers

    @classmethod
    def of(cls, packing: PackedLayers) -> "VllmCodesConfig":
        declared = settings(packing.quantize)
        groups, inputs = declared["config_groups"], _BY_TOKEN if packing.quantize == "fp8" else None
        groups["experts"] = groups["all"] | {"targets": ["Experts"], "input_activations": inputs}
        config: VllmCodesConfig = cls.from_config(declared)
        config.packing = packing
        return config

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.packing.rename(hf_to_vllm_mapper.apply_dict)

    def get_scheme_dict(self, layer: Any, layer_name: str | None = None) -> dict[str, Any] | None:
        if is_experts := isinstance(layer, RoutedExperts):
            misfit = _misfit(layer.moe_config, self.packing.quantize)
        elif isinstance(layer, LinearBase):
            outputs = getattr(layer, "output_size_per_partition", layer.output_size)
            inputs = getattr(layer, "input_size_per_partition", layer.input_size)
            misfit = VLLM.linear_misfit(outputs, inputs)
            if layer.has_bias and outputs % (128 if inputs % 128 else 64):
                misfit = "Marlin would pad their biases, which a reload then gets wrong"
        else:
            return None
        if not self.packing.takes(layer, layer_name or "", self.packed_modules_mapping, misfit):
            return None
        if is_experts:
            layer.moe_config.moe_backend = "marlin"
        scheme = self.target_scheme_map["Experts" if is_experts else "Linear"]
        return {**scheme, "format": self.quant_format}


def refuse_floats(model: torch.nn.Module) -> None:
    """An update would cast floats into FP8 codes, and leave their scales unfilled.

    The codes of int8 have a name of their own, so vLLM finds no place for floats there.
    """
    for _, layer in packed_layers(model):
        parameter: Any
        for parameter in layer.parameters(recurse=False):
            if parameter.dtype == torch.float8_e4m3fn:
                parameter.weight_loader = _only_for_codes(parameter.weight_loader)
    record_metadata_for_reloading(model)  # a reload takes its parameters' loaders from that record


def _only_for_codes(loader: Callable[..., Any]) -> Callable[..., Any]:
    if isinstance(loader, MethodType):  # vLLM unbinds those, so that a model can be freed
        return MethodType(_only_for_codes(loader.__func__), loader.__self__)

    @wraps(loader)
    def load_codes(*args: Any, **kwargs: Any) -> Any:
        if any(torch.is_tensor(one) and one.itemsize > 1 for one in (*args, *kwargs.values())):
            raise ShardprepError(
                "This engine holds the shards' FP8 codes, and can't take other weights in their "
                """place. Start it again with --model-loader-extra-config '{"packed": false}'."""
            )
        return loader(*args, **kwargs)

    return load_codes


def _misfit(experts: Any, quantize: str) -> str | None:
    """Marlin is the one kernel that takes either kind of code with a scale for each channel."""
    parallel = experts.moe_parallel_config
    is_routed_apart = parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels
    if experts.moe_backend not in ("auto", "marlin") or parallel.enable_eplb or is_routed_apart:
        return "Marlin does not fit this --moe-backend, --all2all-backend or --enable-eplb"
    sizes = experts.hidden_dim, experts.intermediate_size_per_partition
    return VLLM.experts_misfit(quantize, *sizes)
