"""Tells a module that it now has only some of the heads, in the ways that its family states."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from shardprep.families.blueprint import Attention
from shardprep.geometry.axes import Size
from shardprep.parallel.ranks.world import Group


class _LocalConfig:
    """The model's config with some of this rank's sizes, for a module that reads it in forward."""

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_config"), name)


def resize(module: Any, sizes: Mapping[str, Size], group: Group) -> None:
    for attribute, size in sizes.items():
        owner, name = module, attribute.removeprefix("config.")
        if name != attribute:
            owner = module.config = _LocalConfig(module.config)
        setattr(owner, name, size.share(group.rank, group.size))


def narrow_arguments(module: nn.Module, attention: Attention, group: Group) -> None:
    """The model builds ALiBi's biases for all heads, since each slope depends on their count."""
    mine, total = attention.heads.of_rank(group.rank, group.size)[0], attention.heads.query
    names, own = list(inspect.signature(module.forward).parameters), slice(mine.start, mine.stop)

    def narrowed(name: str, value: Any) -> Any:
        if name not in attention.per_head_arguments or not isinstance(value, Tensor):
            return value
        if value.ndim == 4 and value.shape[1] == total:  # [batch, heads, queries, keys]
            return value[:, own]
        if value.ndim == 3:  # [batch * heads, 1, keys]
            return value.unflatten(0, (-1, total))[:, own].flatten(0, 1)
        return value

    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return tuple(map(narrowed, names, args)), {k: narrowed(k, v) for k, v in kwargs.items()}

    module.register_forward_pre_hook(hook, with_kwargs=True)
