"""The encodings that a config announces, for sizing a model whose weights are not at hand."""

import re
from collections.abc import Callable, Iterator, Mapping
from fnmatch import translate
from functools import lru_cache
from typing import Any, NamedTuple

from shardprep.base.errors import ShardprepError
from shardprep.encodings.encoding import Along, Encoding, Kind, Member, Target
from shardprep.encodings.settings import Settings, refusal
from shardprep.families.blueprint import Blueprint
from shardprep.families.configs.config import RESTORE

_EXCLUSIONS = ("modules_to_not_convert", "ignore", "exclude_modules", "ignored_layers")


class _Scheme(NamedTuple):
    name: str
    bits: int
    tile: tuple[int | None, int | None]  # outputs and inputs to a scale; None for all
    scale_type: str = "F32"
    has_zeros: bool = False


_NVFP4, _MXFP4 = _Scheme("NVFP4", 4, (1, 16), "F8_E4M3"), _Scheme("MXFP4", 4, (1, 32), "U8")
_FP8, _MXFP8 = _Scheme("FP8", 8, (None, None)), _Scheme("FP8", 8, (1, 32), "U8")
_SCHEMES = {
    **dict.fromkeys(("nvfp4", "w4a16_nvfp4"), _NVFP4),
    **dict.fromkeys(("fbgemm_fp8", "fp8_per_channel_per_token"), _FP8._replace(tile=(1, None))),
    **{"mxfp4": _MXFP4, "mxfp8": _MXFP8, "fp8": _FP8, "fp8_pb_wo": _FP8._replace(tile=(128, 128))},
}


class Declared:
    def __init__(self, settings: Settings, config: Mapping[str, Any], blueprint: Blueprint) -> None:
        settings.check_method()
        self._settings, self._config, self._bare = settings, config, blueprint.bare
        values, layers = settings.values, settings.values.get("quantized_layers")
        self._excluded = self._matcher(
            [pattern for key in _EXCLUSIONS for pattern in _listed(values.get(key))]
        )
        self._layers = {
            self._bare(str(module)): _SCHEMES.get(str(own.get("quant_algo")).lower())
            for module, own in (layers.items() if isinstance(layers, dict) else ())
            if isinstance(own, dict)
        }
        self._groups = [
            (self._matcher(_listed(group.get("targets")) or ["Linear"]), self._of(group["weights"]))
            for group in settings.groups
        ]

    def encoding(self, name: str, target: Target, is_expert: bool) -> Encoding | None:
        module = self._bare(name.removesuffix(".weight"))
        scheme = self._scheme(module, is_expert)
        return scheme and _encoding(scheme, target, name.endswith(".weight"))

    def _scheme(self, module: str, is_expert: bool) -> _Scheme | None:
        settings, values = self._settings, self._settings.values
        if listed := next(filter(None, map(self._layers.get, _parents(module))), None):
            return listed
        if settings.blocks and values.get("quant_method") == "fp8":
            if is_expert and self._config.get("expert_dtype") == "fp4":
                return _MXFP4
            is_excluded = self._excluded(module) and not self._layers
            return None if is_excluded else _FP8._replace(tile=settings.blocks[0])
        if self._layers or self._excluded(module):
            return None
        if settings.method in ("gptq", "awq"):
            bits, size = values.get("bits", values.get("w_bit", 4)), values.get("group_size", 128)
            scheme = self._of({"num_bits": bits, "group_size": size, "symmetric": False})
            return scheme._replace(name=settings.method.upper())
        if settings.method == "mxfp4":
            return _MXFP4 if is_expert else None
        of_groups = (scheme for matches, scheme in self._groups if matches(module))
        return _SCHEMES.get(settings.method.lower()) or next(of_groups, None)

    def _of(self, weights: Mapping[str, Any]) -> _Scheme:
        bits, size = weights.get("num_bits"), weights.get("group_size")
        if bits not in (4, 8):
            raise refusal(f"{self._settings.method} at {bits} bits")
        size = size if type(size) is int and 0 < size < 2**31 else None
        if weights.get("type") == "float" and bits == 4:
            return _MXFP4 if size == 32 else _NVFP4
        tile = (None if weights.get("strategy") == "tensor" else 1, size)
        if weights.get("strategy") == "block" and self._settings.blocks:
            tile = self._settings.blocks[0]
        name = "FP8" if weights.get("type") == "float" else f"int{bits}"
        return _Scheme(name, bits, tile, "BF16", weights.get("symmetric") is False)

    def _matcher(self, patterns: list[str]) -> Callable[[str], bool]:
        """Tools write whole names, parts of names, globs, and regular expressions after `re:`."""
        globs = [self._bare(p) for p in patterns if "*" in p and not p.startswith("re:")]
        names = {self._bare(pattern) for pattern in patterns}
        try:
            expressions = [re.compile(p[3:]) for p in patterns if p.startswith("re:")]
            globbed = re.compile("|".join(map(translate, globs)) or "(?!)")
        except re.error as error:
            raise ShardprepError(
                f"config.json's quantization_config has a bad pattern ({error}). {RESTORE}"
            ) from None

        def matches(module: str) -> bool:
            parts, spellings = module.split("."), (module, f"model.{module}")
            ends = (".".join(parts[start:]) for start in range(len(parts)))
            return (
                not names.isdisjoint(["Linear", *parts, *ends, *_parents(module)])
                or any(map(globbed.match, [*_parents(module), spellings[1]]))
                or any(e.match(spelling) for e in expressions for spelling in spellings)
            )

        return matches


def _listed(value: object) -> list[str]:
    return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []


def _parents(module: str) -> Iterator[str]:
    while module:
        yield module
        module = module.rpartition(".")[0]


@lru_cache(maxsize=256)
def _encoding(scheme: _Scheme, target: Target, has_suffix: bool) -> Encoding:
    """Of the right size. Its members' names and packing need not be the format's own."""
    stem, (rows, columns) = ".weight" if has_suffix else "", scheme.tile
    inputs = target.inputs(columns) if columns else 1
    codes = target.axes(target.outputs(), Along(target.input_axis, 8 // scheme.bits))
    scales = target.axes(target.outputs(rows) if rows else 1, inputs)
    members = [
        Member("codes", stem, "U8" if scheme.name != "FP8" else "F8_E4M3", codes),
        Member("scales", f"{stem}_scale", scheme.scale_type, scales),
    ]
    if scheme.has_zeros:
        zeros = target.axes(target.outputs(32 // scheme.bits), inputs)
        members.append(Member("zeros", f"{stem}_zero_point", "I32", zeros))
    kind: Kind = "uint4" if scheme.bits == 4 else "uint8"
    return Encoding(scheme.name, kind, tuple(members), target.shape)
