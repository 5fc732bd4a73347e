"""Split a Hugging Face checkpoint once, into per-rank shards for DeepSpeed, vLLM and SGLang.

The names in `__all__` are the public interface. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardprep.base.errors import ShardprepError, require_extra
from shardprep.base.version import VERSION as __version__

if TYPE_CHECKING:
    from shardprep.commands.generate import generate
    from shardprep.commands.info import info
    from shardprep.commands.merge import merge
    from shardprep.commands.plan import plan
    from shardprep.commands.pull import pull
    from shardprep.commands.push import push
    from shardprep.commands.split import split
    from shardprep.commands.verify import verify
    from shardprep.engines.deepspeed.shards import Shards, load

__all__ = [
    "ShardprepError",
    "Shards",
    "__version__",
    "generate",
    "info",
    "load",
    "merge",
    "plan",
    "pull",
    "push",
    "split",
    "verify",
]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` needs no numpy and a split needs no torch.
    if name in ("Shards", "load"):
        require_extra("deepspeed")
        return getattr(import_module("shardprep.engines.deepspeed.shards"), name)
    if name in __all__:
        return getattr(import_module(f"shardprep.commands.{name}"), name)
    raise AttributeError(f"module 'shardprep' has no attribute {name!r}")
