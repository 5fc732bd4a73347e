"""What a checkpoint says of its own quantization, which its tensors may not bear out."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeGuard

from shardprep.base import limits
from shardprep.base.errors import ShardprepError
from shardprep.base.json_files import parse_object
from shardprep.storage.location import Location

# Where tools put the settings when config.json has none, and the key that holds them there.
SETTINGS_FILES = {
    "hf_quant_config.json": "quantization",
    "quantize_config.json": "",
    "quant_config.json": "",
}
CONFIG_KEYS = ("quantization_config", "compression_config")

_READABLE = (
    *("fp8", "fbgemm_fp8", "mxfp8", "mxfp4", "gptq", "awq"),
    *("float-quantized", "naive-quantized", "int-quantized", "pack-quantized", "mixed-precision"),
    *("mxfp8-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized"),
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "MXFP4", "NVFP4", "W4A16_NVFP4"),
    "MIXED_PRECISION",
)


@dataclass(frozen=True, eq=False)
class Settings:
    values: Mapping[str, Any]

    @cached_property
    def method(self) -> str:
        """compressed-tensors' format, ModelOpt's algorithm, or else the `quant_method`."""
        values = self.values
        if values.get("load_in_4bit") or values.get("load_in_8bit"):
            return "bitsandbytes"
        # Their own files name no method, and give the width under different keys.
        implied = (
            "awq" if "w_bit" in values else "gptq" if "bits" in values else "an unknown method"
        )
        method = values.get("quant_algo") or values.get("quant_method", implied)
        return str(values.get("format", method) if method == "compressed-tensors" else method)

    @cached_property
    def groups(self) -> list[dict[str, Any]]:
        """compressed-tensors' schemes: each has `targets` and `weights`."""
        groups = self.values.get("config_groups")
        found = groups.values() if isinstance(groups, dict) else ()
        return [g for g in found if isinstance(g, dict) and isinstance(g.get("weights"), dict)]

    @cached_property
    def blocks(self) -> list[tuple[int, int]]:
        found = [group["weights"].get("block_structure") for group in self.groups]
        sizes = [size for size in (self.values.get("weight_block_size"), *found) if size]
        pairs = [size for size in sizes if isinstance(size, list) and len(size) == 2]
        return [(rows, columns) for rows, columns in pairs if _is_size(rows) and _is_size(columns)]

    @property
    def is_asymmetric(self) -> bool:
        """Whether every integer weight must have zero points."""
        schemes = [group["weights"] for group in self.groups]
        return {s.get("symmetric", True) for s in schemes if s.get("type") != "float"} == {False}

    def group_size(self, inputs: int, count: int) -> int:
        """How many inputs share each of `count` scales. The last group may be short."""
        declared = [self.values.get("group_size"), self.values.get("q_group_size")]
        declared += [group["weights"].get("group_size") for group in self.groups]
        fitting = (size for size in declared if _is_size(size) and -(-inputs // size) == count)
        return next(fitting, max(1, inputs // max(1, count)))

    def check_method(self) -> None:
        if self.values and self.method not in _READABLE:
            raise refusal(self.method)

    def check_computation(self) -> None:
        if self.values.get("transform_config") or self.values.get("quantization_mode") == "online":
            raise ShardprepError(
                "This checkpoint's quantization_config changes what the model computes as it runs "
                "(transforms, or online quantization), which shardprep cannot do. Split the "
                "unquantized model instead. If this is that model, remove the quantization_config."
            )


def _is_size(value: Any) -> TypeGuard[int]:
    return type(value) is int and 0 < value < 2**31


def read_settings(location: Location, config: Mapping[str, Any]) -> Settings:
    holders = [c for c in (config, config.get("text_config")) if isinstance(c, Mapping)]
    values = next((c[key] for c in holders for key in CONFIG_KEYS if c.get(key)), None)
    for name, key in SETTINGS_FILES.items():
        if not values and location.has(name):
            data = location.read(name, limits.CONFIG_BYTES)
            values = parse_object(data, f"{location.label}/{name}")
            values = values.get(key, values)
    return Settings(values if isinstance(values, dict) else {"unknown": values} if values else {})


def without_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """So that transformers builds ordinary layers."""
    kept = {key: value for key, value in config.items() if key not in CONFIG_KEYS}
    text = kept.get("text_config")
    return kept | {"text_config": without_settings(text)} if isinstance(text, dict) else kept


def refusal(method: str) -> ShardprepError:
    return ShardprepError(
        f"This checkpoint is quantized with {method:.80}, which shardprep cannot cut. Split the "
        "unquantized model instead, with --quantize if it must be smaller, or a copy in FP8, "
        "NVFP4, AWQ or GPTQ."
    )
