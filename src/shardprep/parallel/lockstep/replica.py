"""Makes one rank's model answer as one with the others of its replica."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from shardprep.families.blueprint import Blueprint
from shardprep.parallel.lockstep.batching import Batching
from shardprep.parallel.lockstep.forward import Lockstep, wrap_method
from shardprep.parallel.lockstep.generating import Generating, shared_random_state
from shardprep.parallel.ranks.world import Group


def keep_in_step(
    model: Any,
    blueprint: Blueprint,
    group: Group,
    device: torch.device,
    require_loaded: Callable[[], None],
) -> None:
    def generate_alone(generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        require_loaded()
        with shared_random_state(group, device):
            return generate(*args, **kwargs)

    if group.size == 1:
        if model.can_generate():
            wrap_method(model, "generate", generate_alone)
        return
    lockstep = Lockstep(model, blueprint, group, require_loaded)
    if not model.can_generate():
        return
    # Layers that keep keys and values all have the same heads; linear attention keeps none.
    heads = min(blueprint.attentions.values(), key=lambda layer: layer.is_linear).heads
    query, key_value = map(len, heads.of_rank(group.rank, group.size))
    Generating(model, lockstep, group, device)
    Batching(model, lockstep, group, key_value)
    own_heads = {heads.query: query, heads.key_value: key_value}
    wrap_method(model, "_get_static_cache_init_shape", partial(_own_cache_shape, own_heads))


def _own_cache_shape(own_heads: dict[int, int], whole_shape: Callable[[], Any]) -> Any:
    """For a static cache that is made before the first pass. None lets that pass shape it."""
    heads, head_size = whole_shape() or (None, None)
    return (own_heads[heads], head_size) if isinstance(heads, int) and heads in own_heads else None
