"""Opens a source, and matches its tensors with the blueprint of its config."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from shardprep import families
from shardprep.base import limits
from shardprep.base.dtypes import CODES, NAMES, WIDTH
from shardprep.base.errors import ShardprepError, some_of
from shardprep.base.file_names import MANIFEST
from shardprep.base.json_files import parse_object
from shardprep.base.sizes import format_size
from shardprep.checkpoints.checkpoint import (
    ADAPTER_ADVICE,
    has_only_a_config,
    read_checkpoint,
    read_config,
)
from shardprep.checkpoints.shard_folder import read_shard_folder
from shardprep.encodings import encoding_for
from shardprep.encodings.encoding import Encoded, Writable
from shardprep.encodings.recognition import check_method, quantization_of, recognise
from shardprep.families.blueprint import Blueprint, Role
from shardprep.families.configs.generation import GENERATION_FILE, check_generation
from shardprep.geometry.axes import shape_of
from shardprep.prepare.adapter import CONFIG as ADAPTER_CONFIG
from shardprep.prepare.matching import Described, match
from shardprep.prepare.model import Prepared
from shardprep.prepare.partial import advice_on_mismatch, model_stored
from shardprep.shards.history import History
from shardprep.shards.parsing import read_manifest
from shardprep.storage.addresses import StrPath
from shardprep.storage.files import File
from shardprep.storage.location import Location
from shardprep.storage.opening import open_location
from shardprep.tensors.tensor import Tensor


@dataclass(frozen=True)
class Source:
    model: Prepared  # as it is stored
    files: list[File]
    notes: list[str]
    history: History | None = None  # set for a shard folder

    def needs_dtype(self) -> str | None:
        """Why it can't be split as it is stored, if it can't."""
        tensors = self.model.tensors.values()
        encodings = (tensor.encoding for tensor in tensors if isinstance(tensor, Encoded))
        if (foreign := next((e for e in encodings if not isinstance(e, Writable)), None)) is None:
            return None
        size = format_size(2 * sum(prod(tensor.shape) for tensor in tensors))
        return f"This checkpoint is {foreign.name}. Dequantized to 16 bits it takes about {size}"


def open_model(address: StrPath, revision: str | None, download: bool = False) -> Location:
    return open_location(address, ("config.json",), revision, download=download)


def read_source(location: Location, has_adapter: bool = False) -> Source:
    """A checkpoint or a shard folder, which must be of a model that would load."""
    config, notes = read_config(location), list[str]()
    if not has_adapter and location.has(ADAPTER_CONFIG):
        raise ShardprepError(f"{location.label} has an {ADAPTER_CONFIG}. {ADAPTER_ADVICE}")
    if location.has(MANIFEST):
        return read_shards(location, families.vet)
    blueprint = families.describe(config)
    checkpoint, settings = read_checkpoint(location, config), quantization_of(location, config)
    if not checkpoint.unindexed:
        config, blueprint = model_stored(config, blueprint, checkpoint.tensors, notes)
    _vet(location, config, blueprint)
    stored = recognise(checkpoint.tensors, settings)
    if settings and not any(isinstance(tensor, Encoded) for tensor in stored.values()):
        notes.append("The weights are not quantized, so the quantization_config is left out.")
    hint = checkpoint.unindexed and f"The index leaves out {some_of(checkpoint.unindexed)}; add it."
    return Source(_matched(config, blueprint, stored, hint or ""), checkpoint.files, notes)


def read_shards(
    location: Location, vet: Callable[[Blueprint, dict[str, Any]], None] = lambda *_: None
) -> Source:
    """By default also those of a model that would not load, since any shards can be merged."""
    manifest, config = read_manifest(location), read_config(location)
    blueprint, checkpoint = families.describe(config), read_shard_folder(location, manifest)
    vet(blueprint, config)
    stored = checkpoint.tensors
    for name, weight in blueprint.weights.items():
        encoding = encoding_for(weight, manifest.quantize)
        suffixes = encoding.member_axes(weight.axes)
        if len(suffixes) > 1 and all(name + suffix in stored for suffix in suffixes):
            stored[name] = Encoded(encoding, {s: stored.pop(name + s) for s in suffixes})
    # What the shards tie stays tied, whatever their config now says.
    stored |= {name: stored[source] for name, source in manifest.tied.items()}
    model = _matched(config, blueprint, stored)
    model = replace(model, dtype=manifest.dtype, quantize=manifest.quantize)
    return Source(model, checkpoint.files, [], manifest.history)


def read_source_or_config(location: Location) -> Source:
    """For sizing. With no weights there, the tensors have shapes and no values."""
    config = read_config(location)
    if location.has(MANIFEST) or not has_only_a_config(location, config):
        return read_source(location)
    blueprint = families.describe(config)
    check_method(quantization_of(location, config))
    _vet(location, config, blueprint)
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
    note = "There are no weights here: sizes come from config.json, for the text model."
    return Source(_matched(config, blueprint, tensors), [], [note])


def _matched(
    config: dict[str, Any], blueprint: Blueprint, stored: dict[str, Tensor], hint: str = ""
) -> Prepared:
    tensors = match(blueprint, stored, hint or advice_on_mismatch(config, blueprint, stored))
    elements: Counter[str] = Counter()
    for tensor in tensors.values():
        elements[tensor.dtype] += prod(tensor.shape)
    commonest = max(elements, key=lambda code: (elements[code], WIDTH[code]))
    return Prepared(config, blueprint, commonest if commonest in NAMES else "F32", None, tensors)


def _vet(location: Location, config: dict[str, Any], blueprint: Blueprint) -> None:
    families.vet(blueprint, config)
    own = None
    if location.has(GENERATION_FILE):
        data = location.read(GENERATION_FILE, limits.CONFIG_BYTES)
        with suppress(ShardprepError):  # transformers then goes by config.json
            own = parse_object(data, GENERATION_FILE)
    if blueprint.task == "generation":
        check_generation(config, own)
