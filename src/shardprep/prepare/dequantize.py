"""Recognises quantized checkpoints: FP8 and MXFP4 become floats, and the rest are refused."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from shardprep.errors import ShardprepError
from shardprep.source.files import Extent
from shardprep.source.stored import Stored
from shardprep.tensor import Tensor
from shardprep.views.fp8 import Fp8
from shardprep.views.mxfp4 import GROUP_BYTES, Mxfp4
from shardprep.views.transposed import Transposed

_METHOD_NAMES = {"gptq": "GPTQ", "awq": "AWQ"}
_TELLTALES = {
    "g_idx": "GPTQ",
    "qweight": "GPTQ or AWQ",
    "absmax": "bitsandbytes",
    "quant_map": "bitsandbytes",
    "SCB": "bitsandbytes",
    "weight_packed": "compressed-tensors (packed)",
}
# These scale activations or the KV cache, which stay in floating point here.
_ACTIVATION_SCALES = ("input_scale", "input_scale_ub", "activation_scale", "k_scale", "v_scale")


def quantization_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config's settings; refuses every method but FP8 and MXFP4."""
    text = config.get("text_config")
    settings = config.get("quantization_config") or config.get("compression_config")
    settings = settings or (text.get("quantization_config") if isinstance(text, dict) else None)
    if not settings:
        return {}
    if not isinstance(settings, dict):
        raise _refusal("an unknown method")
    method = str(settings.get("quant_method", "an unknown method"))
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        method = "bitsandbytes"
    if method == "compressed-tensors":
        if settings.get("transform_config"):
            raise _refusal("compressed-tensors (with transforms)")
        if settings.get("format") not in ("float-quantized", "naive-quantized"):
            raise _refusal(f"compressed-tensors ({settings.get('format')})")
    elif method not in ("fp8", "fbgemm_fp8", "mxfp4"):
        raise _refusal(_METHOD_NAMES.get(method, method))
    return settings


def dequantize(
    tensors: Mapping[str, Tensor], settings: dict[str, Any]
) -> tuple[dict[str, Tensor], str | None]:
    """The tensors with their scales folded in, and the name of the format, if there was one."""
    endings = {name.rpartition(".")[2] for name in tensors}
    for ending, method in _TELLTALES.items():
        if ending in endings:
            raise _refusal(method)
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
    if kind:
        result = {n: t for n, t in result.items() if n.rpartition(".")[2] not in _ACTIVATION_SCALES}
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
        "unquantized model instead; --quantize int8 halves its size."
    )
