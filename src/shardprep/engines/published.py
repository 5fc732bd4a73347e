"""A model's tensors as its publisher names and stacks them, for an engine's own loading."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from weakref import WeakKeyDictionary

import msgspec
import torch

from shardprep.base.errors import ShardprepError, some_of
from shardprep.checkpoints.checkpoint import read_checkpoint, read_config
from shardprep.encodings.decoding import Encoded
from shardprep.engines.lazy import LazyWeights
from shardprep.families.forms import Stacked
from shardprep.loader.loader import Loader, Position
from shardprep.loader.source import StoredModel
from shardprep.prepare.conversion import as_checkpoint
from shardprep.prepare.forms import as_usually_stored
from shardprep.storage.files import File
from shardprep.tensors.rows import reshaped
from shardprep.tensors.tensor import Tensor

_MERGED = WeakKeyDictionary[StoredModel, dict[str, Tensor]]()  # for the header, and then the load


def published_weights(
    stored: StoredModel, rank: Position, packed: Mapping[str, str] | None = None
) -> LazyWeights:
    """Those that `merge` would write. Any other checkpoint is taken as it is, whatever its type.

    `rank` is the process's tensor-parallel one, which says whose copy of a norm it reads.
    `packed` has the weights that the engine holds as the codes of `--quantize`, and their kind.
    """
    files: list[File] = []
    if stored.manifest:
        tensors = _merged(stored)
    else:
        checkpoint = read_checkpoint(stored.location, read_config(stored.location))
        tensors, files = checkpoint.tensors, checkpoint.files
    tensors = _with_codes(stored, tensors, packed) if packed else tensors
    parts, verify = list(chain(*stored.parts)), stored.options.verify

    def make_loader(device: torch.device) -> Loader:
        return Loader(device, parts, files, rank, Position(), verify, may_repeat=False)

    return LazyWeights(tensors, make_loader, _released_transposed(stored, tensors))


def coded_weights(stored: StoredModel) -> dict[str, Encoded]:
    """Those that `--quantize` rounded, less the prediction layers. Experts come one by one."""
    if not (stored.manifest and stored.manifest.quantize):
        return {}
    model = stored.source.model
    tensors = as_usually_stored(model.blueprint, model.tensors)
    return {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Encoded)}


def _with_codes(
    stored: StoredModel, floats: dict[str, Tensor], packed: Mapping[str, str]
) -> dict[str, Tensor]:
    """Under compressed-tensors' names, in the place of their floats."""
    coded, quantize = coded_weights(stored), stored.manifest and stored.manifest.quantize
    if other := [name for name, kind in packed.items() if kind != quantize or name not in coded]:
        raise ShardprepError(
            f"The engine holds {some_of(other)} in {packed[other[0]]}, and "
            f"{stored.location.label} does not. Split that with --quantize {packed[other[0]]}, or "
            "start the engine from it."
        )
    stacks = {
        f.stored: f.names for f in stored.source.model.blueprint.forms if isinstance(f, Stacked)
    }
    tensors, suffix = {}, "_packed" * (quantize == "int8")
    for name, tensor in floats.items():
        names = stacks.get(name, (name,))
        if names[0] not in packed:
            tensors[name] = tensor
            continue
        for own in names:
            codes, scales = coded[own].members
            tensors[own + suffix] = codes
            tensors[f"{own}_scale"] = reshaped(scales, (*scales.shape, 1))
    return tensors


def _released_transposed(stored: StoredModel, tensors: dict[str, Tensor]) -> set[str]:
    """transformers takes these stacks either way round, and the engines only as released."""
    forms = stored.source.model.blueprint.forms if stored.manifest else ()
    stacks = [f for f in forms if isinstance(f, Stacked) and f.may_be_transposed]
    for stack in stacks:
        if stack.stored in tensors and stack.shape[1] == stack.shape[2]:
            raise ShardprepError(
                f"The matrices of {stack.stored} are square, so the shards don't say which way "
                "round this engine should take them. Serve the original model."
            )
    return {stack.stored for stack in stacks}


def write_header(stored: StoredModel, path: Path) -> None:
    """A safetensors file that lists the shards' tensors, and ends before their data."""
    listed = {n: {"dtype": t.dtype, "shape": t.shape} for n, t in _merged(stored).items()}
    header = msgspec.json.encode(listed)
    path.write_bytes(len(header).to_bytes(8, "little") + header)


def _merged(stored: StoredModel) -> dict[str, Tensor]:
    assert stored.manifest
    if stored not in _MERGED:
        contents = as_checkpoint(replace(stored.source.model, tied=stored.manifest.tied), None)
        _MERGED[stored] = {item.name: tensor for item, tensor in contents.tensors.items()}
    return _MERGED[stored]
