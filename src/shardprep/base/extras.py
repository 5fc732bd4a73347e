"""Packages that only some uses need."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardprep.base.errors import ShardprepError


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ShardprepError(
            f"This needs {error.name}, which is not installed. Install shardprep with its "
            f"[{extra}] extra: in a checkout, pip install '.[{extra}]'."
        ) from None
