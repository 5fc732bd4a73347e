"""The transformers model with no storage for its weights, and real rotary tables and masks."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from shardprep.errors import ShardprepError
from shardprep.families.blueprint import Blueprint

# Through these, a config could name a kernel on the Hub, which transformers would fetch and run.
_IMPLEMENTATION_KEYS = ("attn_implementation", "experts_implementation")


def build_skeleton(
    folder: Path,
    values: dict[str, Any],
    blueprint: Blueprint,
    dtype: torch.dtype,
    options: dict[str, str],
) -> Any:
    model_type = values["model_type"]
    if model_type not in transformers.CONFIG_MAPPING:
        raise ShardprepError(
            f"transformers {transformers.__version__} does not know {model_type}. Upgrade it."
        )
    config = transformers.CONFIG_MAPPING[model_type].from_dict(_without_implementations(values))
    config.name_or_path = str(folder)
    with torch.device("meta"):
        model = _model_class(config, blueprint)._from_config(config, dtype=dtype, **options)
    _compute_buffers(model)
    if model.can_generate() and (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model.eval()


def _without_implementations(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_implementations(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if not any(word in key for word in _IMPLEMENTATION_KEYS)
    }


def _model_class(config: Any, blueprint: Blueprint) -> Any:
    name = str((config.architectures or [""])[0])
    named = getattr(transformers, name, None) if name.isidentifier() else None
    if getattr(named, "config_class", None) is type(config):
        return named
    if blueprint.task == "bare":
        return transformers.MODEL_MAPPING[type(config)]
    if blueprint.task != "generation":
        raise ShardprepError(
            f"config.json names the class {name:.100}, which transformers does not have for "
            f"{config.model_type}. Correct its architectures entry."
        )
    if config.is_encoder_decoder:
        return transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING[type(config)]
    if hasattr(config, "vision_config"):
        return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def computed_buffers(model: nn.Module) -> list[tuple[nn.Module, str, torch.Tensor]]:
    """Those that no checkpoint holds."""
    return [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if name in module._non_persistent_buffers_set
    ]


def _compute_buffers(model: Any) -> None:
    """As `from_pretrained` does: allocate them, then initialise all that is not marked as done."""
    for tensor in model.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True
    for module, name, meta in computed_buffers(model):
        unset = torch.nan if meta.is_floating_point() else 0
        module._buffers[name] = torch.full_like(meta, unset, device="cpu")
    model.initialize_weights()
    for module, name, buffer in computed_buffers(model):
        if buffer.isnan().any():
            raise ShardprepError(
                f"transformers {transformers.__version__} did not initialise "
                f"{type(module).__name__}.{name}. Use a version that shardprep supports."
            )
