"""One rank's model, ready for its weights. Importing this takes seconds."""

from typing import Any, NamedTuple, NoReturn

import torch

from shardprep.base.errors import ShardprepError
from shardprep.base.messages import say
from shardprep.encodings.settings import activations_note, read_settings, without_settings
from shardprep.engines.deepspeed.opening import RankSource
from shardprep.engines.deepspeed.reader import Reader
from shardprep.engines.deepspeed.receiver import Receiver
from shardprep.engines.deepspeed.slots import check_room, dtypes_of, make_slots
from shardprep.families.blueprint import Blueprint
from shardprep.parallel.lockstep.replica import keep_in_step
from shardprep.parallel.model.packing import Packing
from shardprep.parallel.model.skeleton import build_skeleton
from shardprep.parallel.model.surgery import cut_model, model_options
from shardprep.parallel.ranks.world import Group, World


class Choices(NamedTuple):
    dtype: torch.dtype
    attn_implementation: str | None
    round_activations: bool
    cuda_graph: bool


def build_model(
    source: RankSource,
    reader: Reader,
    config: dict[str, Any],
    blueprint: Blueprint,
    choices: Choices,
    world: World,
    group: Group,
    device: torch.device,
    free: int | None,
) -> Any:
    manifest, side_files = source.model.manifest, source.model.side_files
    with world.together(), side_files.opened() as folder:
        settings = read_settings(folder, config)
        settings.check_shards(manifest.encodings.values())
        if world.rank == 0 and (note := activations_note(settings, choices.round_activations)):
            say(note)
        packing = Packing(manifest, blueprint, group.rank, choices.round_activations)
        blueprint, logical = packing.blueprint, packing.logical()
        options = model_options(blueprint, logical)
        if choices.attn_implementation:
            options["attn_implementation"] = choices.attn_implementation
        model = build_skeleton(
            folder.path,
            side_files.name,
            without_settings(config),
            blueprint,
            choices.dtype,
            options,
        )
        cut_model(model, blueprint, logical, group, device)
        packing.empty(model, dtypes_of(model))
        slots = make_slots(model, packing, manifest, group.rank, device)
        check_room(slots, packing, manifest, free, device)
    receiver = Receiver(model, slots, packing, source, reader, world, device)
    if choices.cuda_graph and has_graphs(device) and model.can_generate():
        from shardprep.decode.generate import GraphDecoder

        GraphDecoder(model, group)
    keep_in_step(model, blueprint, group, device, receiver.require_loaded)
    model.save_pretrained = model.push_to_hub = model.resize_token_embeddings = _whole_only
    return model


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def _whole_only(*args: Any, **kwargs: Any) -> NoReturn:
    raise ShardprepError(
        "This model holds one rank's share, so it can't be saved or resized. For an ordinary "
        "checkpoint, run `shardprep merge SHARDS --output DIR`."
    )
