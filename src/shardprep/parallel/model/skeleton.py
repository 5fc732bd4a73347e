"""The transformers model with no storage for its weights, and real rotary tables and masks."""

import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import nn

from shardprep.base.errors import ShardprepError
from shardprep.base.json_files import dump_object
from shardprep.base.messages import say
from shardprep.families import configs_of, mended
from shardprep.families.blueprint import Blueprint
from shardprep.families.configs.schema import recorded_version
from shardprep.families.table import FIRST_VERSION

# Through these, a config could name code, a kernel on the Hub or another file for transformers.
_OUTSIDE = ("auto_map", "configuration_files", "attn_implementation", "experts_implementation")


def build_skeleton(
    folder: Path,
    name: str,
    values: dict[str, Any],
    blueprint: Blueprint,
    dtype: torch.dtype,
    options: dict[str, str],
) -> Any:
    """Built through the Auto classes, which read a config only from a file."""
    values = mended(values)
    for part in configs_of(values):
        _require_version(part.model_type)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_bytes(dump_object(_self_contained(values)))
        try:
            config = transformers.AutoConfig.from_pretrained(
                scratch, dtype=dtype, trust_remote_code=False
            )
            config.name_or_path = name
            with torch.device("meta"):
                model = getattr(transformers, blueprint.auto_class).from_config(
                    config, dtype=dtype, trust_remote_code=False, **options
                )
        except Exception as error:  # its checks raise every kind
            raise ShardprepError(
                f"transformers {transformers.__version__} can't build this model "
                f"({type(error).__name__}: {error!s:.400}). Correct that in {name}/config.json, "
                "or in the options of this call."
            ) from error
        if model.can_generate():
            _read_generation_settings(model, folder, name, scratch)
    _compute_buffers(model)
    return model.eval()


def _require_version(model_type: str) -> None:
    installed = transformers.__version__
    is_known = model_type in transformers.CONFIG_MAPPING
    needed = FIRST_VERSION.get(model_type, installed if is_known else recorded_version())
    if not is_known or Version(installed).release < Version(needed).release:
        raise ShardprepError(
            f"Loading {model_type} needs transformers {needed} or later, and this is {installed}. "
            f'The shards are fine: run `pip install "transformers>={needed}"`.'
        )


def _self_contained(values: dict[str, Any]) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for key, value in values.items():
        if key.endswith("attn_implementation") and _needs_eager(value, values):
            kept[key] = "eager"
        elif not any(word in key for word in _OUTSIDE):
            kept[key] = _self_contained(value) if isinstance(value, dict) else value
    return kept


def _needs_eager(named: object, values: dict[str, Any]) -> bool:
    """Of the implementations that fetch nothing, only eager applies Gemma 2's cap on scores."""
    capped = values.get("attn_logit_softcapping", values.get("model_type") == "gemma2")
    return named == "eager" or (bool(capped) and named not in (None, "sdpa"))


def _read_generation_settings(model: Any, folder: Path, name: str, config_folder: str) -> None:
    """As `from_pretrained` does: from generation_config.json, or failing that from config.json."""
    read = transformers.GenerationConfig.from_pretrained
    try:
        try:
            model.generation_config = read(folder)
        except OSError:
            model.generation_config = read(config_folder, "config.json", _from_model_config=True)
    except (ValueError, TypeError, AttributeError) as error:
        say(f"Warning: transformers rejects the generation settings in {name}: {error!s:.400}")
        say("They are ignored. Correct them there, or pass your own to generate.")


def computed_buffers(model: Any) -> list[tuple[nn.Module, str, torch.Tensor]]:
    """Those that no checkpoint holds."""
    buffers = model.named_non_persistent_buffers(remove_duplicate=False)
    places = ((*path.rpartition("."), buffer) for path, buffer in buffers)
    return [(model.get_submodule(module), name, buffer) for module, _, name, buffer in places]


def _compute_buffers(model: Any) -> None:
    """As `from_pretrained` does: allocate them, then initialise all that is not marked as done."""
    for tensor in model.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True
    for module, name, meta in computed_buffers(model):
        unset = torch.nan if meta.is_floating_point() else 0
        setattr(module, name, torch.full_like(meta, unset, device="cpu"))
    model.initialize_weights()
    for module, name, buffer in computed_buffers(model):
        if buffer.isnan().any():
            raise ShardprepError(
                f"transformers {transformers.__version__} did not initialise "
                f"{type(module).__name__}.{name}. Use a version that shardprep supports."
            )
