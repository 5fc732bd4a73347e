"""Opens a model and applies the options that change its values."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

from shardprep import families
from shardprep.base import limits
from shardprep.base.dtypes import CODES, NAMES, WIDTH
from shardprep.base.errors import ShardprepError, UsageError, some_of
from shardprep.base.json_files import parse_object
from shardprep.base.sizes import format_size
from shardprep.checkpoints.checkpoint import (
    ADAPTER_ADVICE,
    Checkpoint,
    has_only_a_config,
    read_checkpoint,
    read_config,
)
from shardprep.checkpoints.shard_folder import read_shard_folder
from shardprep.encodings import int8
from shardprep.encodings.recognition import check_method, dequantize, quantization_of
from shardprep.families.blueprint import Blueprint, Role
from shardprep.families.first_release import was_understood
from shardprep.families.generation import GENERATION_FILE, check_generation
from shardprep.geometry.axes import shape_of
from shardprep.geometry.plan import Item
from shardprep.prepare.adapter import CONFIG as ADAPTER_CONFIG
from shardprep.prepare.adapter import Adapter
from shardprep.prepare.matching import Described, match, same_values
from shardprep.prepare.partial import advice_on_mismatch, model_stored
from shardprep.shards.manifest import MANIFEST, Manifest, read_manifest
from shardprep.storage.files import File
from shardprep.storage.location import Origin, Repository, StrPath, open_repository
from shardprep.tensors.cast import cast
from shardprep.tensors.tensor import Tensor


@dataclass
class Model:
    """Ready to be cut: `items` say what will be written, and `tensors` give the values."""

    config: dict[str, Any]
    blueprint: Blueprint
    dtype: str
    quantize: str | None
    files: list[File]
    previous: Manifest | None  # set when the source is a shard folder
    items: list[Item] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    tied: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def least_format(self) -> int:
        """Below it, an older release would misread this model's shards."""
        return 1 if was_understood(self.config, self.blueprint) else 2


def open_model(location: StrPath, revision: str | None, download: bool = False) -> Repository:
    return open_repository(location, ("config.json",), revision, download=download)


def open_adapters(
    locations: StrPath | Sequence[StrPath] | None, merged: Sequence[Origin] = ()
) -> list[Adapter]:
    """One that is among those `merged` before is taken at the same commit."""
    given = [locations] if isinstance(locations, str | os.PathLike) else locations or []
    return [
        Adapter(open_repository(location, (ADAPTER_CONFIG,), recorded_commit(location, merged)))
        for location in given
    ]


def recorded_commit(location: StrPath, origins: Sequence[Origin]) -> str | None:
    commits = (origin.commit for origin in origins if origin.name == location)
    return None if os.path.exists(location) else next(commits, None)


def check_quantize(quantize: str | None) -> None:
    if quantize not in (None, "int8"):
        raise UsageError(f"--quantize {quantize} is not supported. Use int8.")


def prepare(
    repository: Repository,
    dtype: str | None = None,
    quantize: str | None = None,
    adapters: Sequence[Adapter] = (),
    *,
    keep_int8: bool = True,
    headers_only: bool = False,
) -> Model:
    """`headers_only` is for sizing: it reads next to no data, and can do with a config alone."""
    config, notes = read_config(repository), list[str]()
    if not adapters and repository.has(ADAPTER_CONFIG):
        raise ShardprepError(f"{repository.label} has an {ADAPTER_CONFIG}. {ADAPTER_ADVICE}")
    blueprint, settings = families.describe(config), dict[str, Any]()
    if repository.has(MANIFEST):
        checkpoint = read_shard_folder(repository, read_manifest(repository))
        if keep_int8:  # else they are being merged, which is always possible
            families.vet(blueprint, config)
    elif headers_only and has_only_a_config(repository, config):
        check_method(quantization_of(repository, config))
        _vet(repository, config, blueprint)
        checkpoint = _from_config(blueprint, config)
        notes.append("There are no weights here: sizes come from config.json, for the text model.")
    else:
        checkpoint = read_checkpoint(repository, config)
        settings = quantization_of(repository, config)
        if not checkpoint.unindexed:
            config, blueprint = model_stored(config, blueprint, checkpoint.tensors, notes)
        _vet(repository, config, blueprint)

    previous = checkpoint.manifest
    stored, packed_as = dequantize(checkpoint.tensors, settings)
    if settings and not packed_as:
        notes.append("The weights are not quantized, so the quantization_config is left out.")
    if previous:  # what the shards tie stays tied, whatever their config now says
        stored |= {name: stored[source] for name, source in previous.tied.items()}
    if previous and previous.quantize:
        stored = _with_int8_scales(blueprint, stored)
        quantize = previous.quantize if keep_int8 else None
    hint = checkpoint.unindexed and f"The index leaves out {some_of(checkpoint.unindexed)}; add it."
    tensors = match(blueprint, stored, hint or advice_on_mismatch(config, blueprint, stored))
    if packed_as and dtype is None:
        size = format_size(2 * sum(prod(tensor.shape) for tensor in tensors.values()))
        wanted = f"This checkpoint is {packed_as}. Dequantized to 16 bits it takes about {size}"
        if not headers_only:
            raise ShardprepError(f"{wanted}; to go ahead, add --dtype bfloat16.")
        dtype = "BF16"
        notes.append(f"{wanted}, which these figures assume. To split it, add --dtype bfloat16.")

    main_dtype = dtype or (previous.dtype if previous else _commonest_dtype(tensors))
    files = checkpoint.files + [adapter.file for adapter in adapters]
    model = Model(config, blueprint, main_dtype, quantize, files, previous, notes=notes)
    return _filled(model, tensors, dtype, adapters, headers_only)


def prepare_again(
    model: Model, dtype: str | None, quantize: str | None, adapters: Sequence[Adapter]
) -> Model:
    """What a reshard with these options would make of the model's shards."""
    stored = {item.name: tensor for item, tensor in zip(model.items, model.tensors, strict=True)}
    stored |= {name: stored[source] for name, source in model.tied.items()}
    quantize, main_dtype = model.quantize or quantize, dtype or model.dtype
    blank = replace(model, dtype=main_dtype, quantize=quantize, items=[], tensors=[], tied={})
    return _filled(blank, _with_int8_scales(model.blueprint, stored), dtype, adapters, False)


def _filled(
    model: Model,
    tensors: dict[str, Tensor],
    dtype: str | None,
    adapters: Sequence[Adapter],
    headers_only: bool,
) -> Model:
    blueprint, main_dtype, quantize, adapted = model.blueprint, model.dtype, model.quantize, tensors
    for adapter in adapters:
        adapted = adapter.apply(blueprint, adapted)
    for name, source in blueprint.tied.items():
        if same_values(adapted[name], adapted[source], thorough=not headers_only):
            model.tied[name] = source
    for name, tensor in adapted.items():
        if name not in model.tied:
            own = main_dtype if isinstance(tensors[name], int8.Dequantized) else tensors[name].dtype
            weight = blueprint.weights.get(name)
            item = Item(name, own, weight.axes if weight else tensor.shape)
            model.items += (items := stored_as(blueprint, item, dtype, quantize))
            if weight and weight.output_axis is not None and quantize:
                model.tensors += int8.quantize(tensor, weight.output_axis, name)
            else:
                model.tensors.append(cast(tensor, items[0].dtype, name))
    if quantize and Role.EXPERTS in blueprint.roles.values():
        model.notes.append(
            f"int8 covers attention, dense MLPs and shared experts. The routed experts, most of "
            f"this model, are not quantized: they stay {NAMES[main_dtype]}."
        )
    return model


def _vet(repository: Repository, config: dict[str, Any], blueprint: Blueprint) -> None:
    families.vet(blueprint, config)
    own = None
    if repository.has(GENERATION_FILE):
        data = repository.read(GENERATION_FILE, limits.CONFIG_BYTES)
        with suppress(ShardprepError):  # transformers then goes by config.json
            own = parse_object(data, GENERATION_FILE)
    if blueprint.task == "generation":
        check_generation(config, own)


def stored_as(
    blueprint: Blueprint, item: Item, dtype: str | None, quantize: str | None
) -> list[Item]:
    """What is written for a tensor, given `--dtype` and `--quantize`."""
    if item.dtype == "I8" or item.name.endswith(int8.SCALE_SUFFIX):
        return [item]
    weight = blueprint.weights.get(item.name)
    if quantize and weight and weight.output_axis is not None:
        scales = Item(item.name + int8.SCALE_SUFFIX, "F32", (item.axes[weight.output_axis],))
        return [item._replace(dtype="I8"), scales]
    never_rounded = blueprint.never_rounded.get(dtype or "")
    if dtype is None or (never_rounded and re.search(never_rounded, item.name)):
        return [item]
    return [item._replace(dtype=dtype)]


def _with_int8_scales(blueprint: Blueprint, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    for name, weight in blueprint.weights.items():
        scales = stored.get(name + int8.SCALE_SUFFIX)
        if scales and name in stored and weight.output_axis is not None:
            stored[name] = int8.Dequantized(stored[name], scales, weight.output_axis)
            del stored[name + int8.SCALE_SUFFIX]
    return stored


def _commonest_dtype(tensors: dict[str, Tensor]) -> str:
    elements: Counter[str] = Counter()
    for tensor in tensors.values():
        elements[tensor.dtype] += prod(tensor.shape)
    commonest = max(elements, key=lambda code: (elements[code], WIDTH[code]))
    return commonest if commonest in NAMES else "F32"


def _from_config(blueprint: Blueprint, config: dict[str, Any]) -> Checkpoint:
    named = (c.get(key) for c in families.configs_of(config) for key in ("dtype", "torch_dtype"))
    dtype = next((CODES[str(name)] for name in named if str(name) in CODES), "F32")
    blueprint.copied.clear()
    blueprint.copy_shapes.clear()
    if blueprint.expects_own_head:
        heads = (module for module, role in blueprint.roles.items() if role is Role.HEAD)
        for module in heads:
            blueprint.tied.pop(f"{module}.weight", None)
    tensors: dict[str, Tensor] = {
        name: Described(dtype, shape_of(weight.axes), None)
        for name, weight in blueprint.weights.items()
        if name not in blueprint.tied
    }
    return Checkpoint(tensors, [])


def output_config(model: Model) -> dict[str, Any]:
    """The source's config, less what no longer describes the weights."""
    stale = ("quantization_config", "compression_config", "transformers_weights", "torch_dtype")

    def refreshed(config: dict[str, Any], top: bool) -> dict[str, Any]:
        kept = {key: value for key, value in config.items() if key not in stale}
        if top or "dtype" in config or "torch_dtype" in config:
            kept["dtype"] = NAMES[model.dtype]
        if "torch_dtype" in config:  # for transformers 4, which the kernel layout needs
            kept["torch_dtype"] = NAMES[model.dtype]
        for key in ("text_config", "vision_config"):
            if top and isinstance(kept.get(key), dict):
                kept[key] = refreshed(kept[key], top=False)
        return kept

    return refreshed(model.config, top=True)
