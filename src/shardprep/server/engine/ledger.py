"""transformers' record of which sequence has which pages, apart from the pages themselves.

Its cache is made for a model with one number in one head, on the CPU, and is never written. So
the real one is free to hold this rank's heads, whatever their shapes, as our kernel reads them.
"""

import inspect
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from transformers.generation.continuous_batching.cache import PagedAttentionCache

from shardprep.runtime.serving.paged.layout import PAGE


def make_ledger(pages: int) -> tuple[Any, dict[str, list[int]]]:
    """The cache for a scheduler, and its table of pages, whose numbers are below `pages + 2`."""
    sizes = {"hidden_size": 1, "head_dim": 1, "intermediate_size": 1, "vocab_size": 3}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    page_option = {"page_size", "block_size"} & _parameters(transformers.ContinuousBatchingConfig)
    settings = transformers.ContinuousBatchingConfig(
        num_blocks=pages,
        max_batch_tokens=1,
        max_blocks_per_request=0,
        max_memory_percent=1.0,
        allow_block_sharing=False,
        **{max(page_option): PAGE},  # "page_size", once it exists
    )
    cpu = torch.device("cpu")
    # The constructor's arguments change from one release of transformers to the next.
    offered = {
        "config": config,
        "continuous_batching_config": settings,
        "device": cpu,
        "dtype": torch.float32,
        "distributed_helper": SimpleNamespace(tp_size=1),
        "tp_plan": {},
        "cached_tensor_meta": {0: [(torch.Size([1, 1, 1, 1]), torch.float32, cpu)] * 2},
    }
    taken = offered.keys() & _parameters(PagedAttentionCache)
    cache = PagedAttentionCache(**{name: offered[name] for name in taken})
    [allocator] = getattr(cache, "group_cache_managers", None) or cache.cache_allocators.values()
    return cache, allocator.block_table


def _parameters(kind: type) -> set[str]:
    return set(inspect.signature(kind).parameters)
