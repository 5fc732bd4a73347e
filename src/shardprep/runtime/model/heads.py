"""Tells an attention module that it now has only some of the heads."""

import inspect
from typing import Any

from torch import Tensor, nn

from shardprep.families.blueprint import Attention
from shardprep.runtime.ranks.world import Group

_PER_HEAD_ARGUMENTS = ("alibi", "position_bias", "attention_mask")


class _LocalConfig:
    """The model's config with this rank's head count, for a module that reads it in forward."""

    def __init__(self, config: Any, heads: int) -> None:
        self._config, self.num_attention_heads = config, heads

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_config"), name)


def keep_own_heads(module: Any, attention: Attention, config: Any, group: Group) -> None:
    query, key_value = attention.heads.of_rank(group.rank, group.size)
    width = len(query) * attention.head_size
    if attention.key_head_size:
        keys = len(key_value) * attention.key_head_size
        channels = 2 * keys + width
        sizes = {"num_v_heads": len(query), "num_k_heads": len(key_value), "conv_dim": channels}
        sizes |= {"key_dim": keys, "value_dim": width}
        module.conv1d.in_channels = module.conv1d.out_channels = module.conv1d.groups = channels
    else:
        sizes = {
            **dict.fromkeys(("num_heads", "n_heads", "num_attention_heads"), len(query)),
            **dict.fromkeys(("num_key_value_heads", "num_kv_heads", "kv_heads"), len(key_value)),
            **dict.fromkeys(("split_size", "embed_dim", "inner_dim"), width),
            "num_key_value_groups": len(query) // len(key_value),
            "kv_dim": len(key_value) * attention.head_size,
        }
    for name, size in sizes.items():
        if hasattr(module, name):
            setattr(module, name, size)
    if hasattr(module, "qkv_proj"):
        module.config = _LocalConfig(module.config, len(query))
    if config.model_type in ("bloom", "mpt") or getattr(config, "alibi", False):
        _keep_own_alibi(module, query, attention.heads.query)


def _keep_own_alibi(module: nn.Module, mine: range, total: int) -> None:
    """The model builds the biases of all heads, since each slope depends on how many there are."""
    names, own = list(inspect.signature(module.forward).parameters), slice(mine.start, mine.stop)

    def narrowed(name: str, value: Any) -> Any:
        if name not in _PER_HEAD_ARGUMENTS or not isinstance(value, Tensor):
            return value
        if value.ndim == 4 and value.shape[1] == total:  # Falcon: [batch, heads, queries, keys]
            return value[:, own]
        if value.ndim == 3:  # BLOOM and MPT: [batch * heads, 1, keys]
            return value.unflatten(0, (-1, total))[:, own].flatten(0, 1)
        return value

    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return tuple(map(narrowed, names, args)), {k: narrowed(k, v) for k, v in kwargs.items()}

    module.register_forward_pre_hook(hook, with_kwargs=True)
