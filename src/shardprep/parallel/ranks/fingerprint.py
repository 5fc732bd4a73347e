"""Boils a call's arguments down to a number that ranks can compare."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import transformers
import xxhash

_HISTORY = "_shardprep_history"


def fingerprint(value: Any) -> int:
    """Never negative, and it fits an int64."""
    digest = xxhash.xxh3_64()
    for data in _contents(value):
        digest.update(data)
    return digest.intdigest() >> 1


def mark_caches(value: Any, history: int) -> None:
    """Each rank's cache has its own heads, so caches are compared by the calls that filled them."""
    if isinstance(value, transformers.Cache):
        setattr(value, _HISTORY, history)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            mark_caches(item, history)


def _contents(value: Any) -> Iterator[bytes]:
    """Functions and other objects are left out: what they do shows in the tokens."""
    if isinstance(value, torch.Tensor):
        yield f"{value.dtype}{value.shape}".encode()
        # `contiguous` would leave a lone element its stride, which `view` refuses.
        flat = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        yield flat.view(torch.uint8).numpy().tobytes()
    elif isinstance(value, transformers.Cache):
        if length := int(value.get_seq_length()):
            yield from _contents([length, getattr(value, _HISTORY, None)])
    elif isinstance(value, transformers.GenerationConfig | transformers.ContinuousBatchingConfig):
        yield from _contents({k: v for k, v in vars(value).items() if not k.startswith("_")})
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            for data in _contents(value[key]):
                yield ascii(key).encode() + data
    elif isinstance(value, list | tuple):
        yield b"[%d]" % len(value)
        for item in value:
            yield from _contents(item)
            yield b","
    elif isinstance(value, np.ndarray | np.generic):
        yield from _contents(value.tolist())
    elif isinstance(value, str | int | float):
        yield ascii(value).encode()
