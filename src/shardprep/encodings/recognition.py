"""Tells a checkpoint's encodings from its tensors and settings, and refuses the unknown ones."""

import re
from collections.abc import Mapping
from typing import Any

from shardprep.base import limits
from shardprep.base.dtypes import FLOATS
from shardprep.base.errors import ShardprepError
from shardprep.base.json_files import parse_object
from shardprep.encodings.fp8 import fold_fp8
from shardprep.encodings.mxfp4 import fold_mxfp4
from shardprep.families.names import is_stale_buffer
from shardprep.storage.location import Location
from shardprep.tensors.tensor import Tensor

_FOLDS = (fold_fp8, fold_mxfp4)  # each replaces the members that it knows, in place
_METHOD_NAMES = {"gptq": "GPTQ", "awq": "AWQ", "nvfp4-pack-quantized": "NVFP4"}
_READABLE = (
    *("fp8", "fbgemm_fp8", "mxfp8", "mxfp4"),
    *("float-quantized", "naive-quantized", "mxfp8-quantized"),  # compressed-tensors' formats
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8"),  # ModelOpt's algorithms
)
_TELLTALES = {
    "weight_scale_2": "NVFP4",
    "weight_global_scale": "NVFP4",
    "g_idx": "GPTQ",
    "qweight": "GPTQ or AWQ",
    "absmax": "bitsandbytes",
    "quant_map": "bitsandbytes",
    "SCB": "bitsandbytes",
    "weight_packed": "compressed-tensors (packed)",
}
# These scale activations or the KV cache, which stay in floating point here.
_ACTIVATION_SCALES = re.compile(
    r"\.(?:input|output|activation|q|k|v|kv|prob)_(?:scale|scale_ub|zero_point)$"
)
_MODELOPT_FILE = "hf_quant_config.json"


def quantization_of(location: Location, config: Mapping[str, Any]) -> dict[str, Any]:
    """What the checkpoint says of itself, which its tensors may not bear out."""
    text = config.get("text_config")
    settings = config.get("quantization_config") or config.get("compression_config")
    settings = settings or (text.get("quantization_config") if isinstance(text, dict) else None)
    if not settings and location.has(_MODELOPT_FILE):
        data = location.read(_MODELOPT_FILE, limits.CONFIG_BYTES)
        settings = parse_object(data, f"{location.label}/{_MODELOPT_FILE}").get("quantization")
    if not settings:
        return {}
    return settings if isinstance(settings, dict) else {"quant_method": "an unknown method"}


def check_method(settings: dict[str, Any]) -> None:
    """Refuses every method but FP8 and MXFP4."""
    method = settings.get("quant_algo") or settings.get("quant_method", "an unknown method")
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        method = "bitsandbytes"
    elif method == "compressed-tensors":
        method = settings.get("format", method)
    elif method == "MIXED_PRECISION" and "NVFP4" in str(settings):
        method = "NVFP4"
    if settings and method not in _READABLE:
        raise _refusal(_METHOD_NAMES.get(str(method), str(method)))


def recognise(tensors: Mapping[str, Tensor], settings: dict[str, Any]) -> dict[str, Tensor]:
    """The logical tensors: the members of each quantized weight become one `Encoded`."""
    if settings.get("transform_config") or settings.get("quantization_mode") == "online":
        raise ShardprepError(
            "This checkpoint's quantization_config changes what the model computes as it runs "
            "(transforms, or online quantization), which shardprep cannot do. Split the "
            "unquantized model instead. If this is that model, remove the quantization_config."
        )
    endings = {name.rpartition(".")[2] for name in tensors}
    telltale = next((method for ending, method in _TELLTALES.items() if ending in endings), None)
    if any(t.dtype not in FLOATS and not is_stale_buffer(name) for name, t in tensors.items()):
        check_method(settings)
    if telltale:
        raise _refusal(telltale)
    result = dict(tensors)
    for fold in _FOLDS:
        fold(result, settings)
    if settings or len(result) < len(tensors):
        result = {n: t for n, t in result.items() if not _ACTIVATION_SCALES.search(n)}
    return result


def _refusal(method: str) -> ShardprepError:
    return ShardprepError(
        f"This checkpoint is quantized with {method:.80}, which shardprep cannot cut. Split the "
        "unquantized model instead."
    )
