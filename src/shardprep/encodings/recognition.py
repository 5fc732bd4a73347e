"""Recognises quantized checkpoints: FP8 and MXFP4 become floats, and the rest are refused."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from shardprep.base import limits
from shardprep.base.dtypes import FLOATS
from shardprep.base.errors import ShardprepError
from shardprep.base.json_files import parse_object
from shardprep.encodings.fp8 import Fp8
from shardprep.encodings.mxfp4 import GROUP_BYTES, Mxfp4
from shardprep.families.names import is_stale_buffer
from shardprep.storage.files import Extent
from shardprep.storage.location import Repository
from shardprep.tensors.stored import Stored
from shardprep.tensors.tensor import Tensor
from shardprep.tensors.transposed import Transposed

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


def quantization_of(repository: Repository, config: Mapping[str, Any]) -> dict[str, Any]:
    """What the checkpoint says of itself, which its tensors may not bear out."""
    text = config.get("text_config")
    settings = config.get("quantization_config") or config.get("compression_config")
    settings = settings or (text.get("quantization_config") if isinstance(text, dict) else None)
    if not settings and repository.has(_MODELOPT_FILE):
        data = repository.read(_MODELOPT_FILE, limits.CONFIG_BYTES)
        settings = parse_object(data, f"{repository.label}/{_MODELOPT_FILE}").get("quantization")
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


def dequantize(
    tensors: Mapping[str, Tensor], settings: dict[str, Any]
) -> tuple[dict[str, Tensor], str | None]:
    """The tensors with their scales folded in, and the name of the format, if there was one."""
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
    result, kind, block = dict(tensors), None, _block_size(settings)
    scales = []
    for name, tensor in tensors.items():
        if tensor.dtype.startswith(("F8_E4", "F8_E5")):
            found = [n for n in (f"{name}_scale_inv", f"{name}_scale") if n in result]
            if len(found) != 1:
                raise _unscaled(name)
            scales.append(result.pop(found[0]))
            result[name], kind = Fp8(tensor, scales[-1], block, name), "FP8"
        elif name.endswith("_blocks") and tensor.dtype == "U8":
            stem = name.removesuffix("_blocks")
            scale = result.pop(f"{stem}_scales", None)
            if not (isinstance(tensor, Stored) and scale and scale.dtype == "U8"):
                raise _unscaled(name)
            if len(scale.shape) < 2 or tensor.shape != (*scale.shape, GROUP_BYTES):
                raise _unscaled(name)
            del result[name]
            result[stem], kind = Transposed(Mxfp4(tensor, scale)), "MXFP4"
    if kind or settings:
        result = {n: t for n, t in result.items() if not _ACTIVATION_SCALES.search(n)}
    _gather_neighbours(scale.extent for scale in scales if scale.extent)
    return result, kind


def _block_size(settings: dict[str, Any]) -> tuple[int, int] | None:
    candidates = [settings.get("weight_block_size")]
    groups = settings.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        match group:
            case {"weights": {"block_structure": size}}:
                candidates.append(size)
    for size in candidates:
        match size:
            case [int(rows), int(columns)] if 0 < rows < 2**31 and 0 < columns < 2**31:
                return rows, columns
    return None


def _gather_neighbours(extents: Iterable[Extent]) -> None:
    """Scales lie side by side; one request each would soon pass the Hub's rate limit."""
    runs: dict[Any, list[list[int]]] = defaultdict(list)
    for file, start, stop in sorted(extents, key=lambda extent: extent.start):
        if runs[file] and start - runs[file][-1][1] <= 4096 and stop - runs[file][-1][0] <= 2**22:
            runs[file][-1][1] = stop
        else:
            runs[file].append([start, stop])
    for file, spans in runs.items():
        for start, stop in spans:
            file.gather(start, stop)


def _unscaled(name: str) -> ShardprepError:
    return ShardprepError(
        f"{name} is quantized, and its scales are missing or do not fit it. "
        "Download the checkpoint again, or use the unquantized model."
    )


def _refusal(method: str) -> ShardprepError:
    return ShardprepError(
        f"This checkpoint is quantized with {method:.80}, which shardprep cannot cut. Split the "
        "unquantized model instead."
    )
