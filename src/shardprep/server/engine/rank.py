"""One rank of a replica, from loading to the end."""

import socket
from typing import Any, NamedTuple, NoReturn

import torch
import transformers

from shardprep.base.errors import ShardprepError
from shardprep.families import context_length
from shardprep.runtime.serving.paged.runner import Runner
from shardprep.runtime.serving.paged.starting import start_runner
from shardprep.runtime.serving.paged.survey import Unsuitable
from shardprep.runtime.shards import Shards, engine_of
from shardprep.server.engine.alone import leave_sampling_to_us, run_alone
from shardprep.server.engine.leader import Leader
from shardprep.server.wire import Channel, Job, Ready, Step

_UNSTATED_CONTEXT = 8192  # for models such as BLOOM and T5, whose configs give none
_STORED_SETTINGS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class Assignment(NamedTuple):
    shards: str
    revision: str | None
    cache_tokens: int | None
    superior: socket.socket  # to the server for rank 0, and to rank 0 for the others
    followers: list[socket.socket]


def serve_rank(assignment: Assignment) -> NoReturn:
    transformers.logging.set_verbosity_error()  # again, for a rank that was not forked
    shards = Shards(assignment.shards, revision=assignment.revision)
    model = engine_of(shards).module
    if not model.can_generate():
        raise ShardprepError(f"{type(model).__name__} does not generate text. Use shardprep.load.")
    with torch.no_grad():
        runner, ready = prepare(model, shards.group, assignment.cache_tokens)
        superior = Channel(assignment.superior)
        if shards.rank:
            _follow(model, runner, superior)
        leader = Leader(model, runner, superior, list(map(Channel, assignment.followers)))
        superior.send(ready)
        leader.run()


def prepare(model: Any, group: Any, cache_tokens: int | None) -> tuple[Runner | None, Ready]:
    config, stored = model.config, model.generation_config
    context = context_length(config.to_dict()) or _UNSTATED_CONTEXT
    takes_images = getattr(config, "vision_config", None) is not None
    leave_sampling_to_us(model)
    try:
        runner = start_runner(model, group, context, cache_tokens, shares_memory=takes_images)
        context, method = min(context, runner.capacity), runner.method
    except Unsuitable as reason:
        runner = None
        method = f"one request at a time through generate, because {reason}"
    ends = stored.eos_token_id
    defaults = {name: getattr(stored, name, None) for name in _STORED_SETTINGS}
    return runner, Ready(
        context=context,
        vocabulary=config.get_text_config().vocab_size,
        end_tokens=[ends] if isinstance(ends, int) else list(ends or ()),
        defaults={name: value for name, value in defaults.items() if value is not None},
        is_encoder_decoder=config.is_encoder_decoder,
        method=method,
    )


def _follow(model: Any, runner: Runner | None, leader: Channel) -> NoReturn:
    while True:
        match leader.receive():
            case Step(spans=spans) if runner:
                runner.run(spans)
            case Job() as job:
                run_alone(model, job, lambda _: False)
