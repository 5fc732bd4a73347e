"""The errors users see: each is one message with the cause and the cure."""

import errno
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import islice

_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape control characters, which a name in a checkpoint could aim at the terminal."""
    return _UNPRINTABLE.sub(lambda found: ascii(found.group())[1:-1], text)


class ShardprepError(Exception):
    """Something the user can put right. The message says what and how."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class UsageError(ShardprepError):
    """An argument is wrong, whatever the files hold."""


def some_of(names: Collection[str], shown: int = 3) -> str:
    listed = ", ".join(name[:200] for name in islice(names, shown))
    return listed if len(names) <= shown else f"{listed} and {len(names) - shown} more"


@contextmanager
def explaining_os_errors() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "start new thread" not in str(error):
            raise
        raise ShardprepError(
            "There is no room for more memory or another thread. Raise this process's limits "
            "(ulimit -v, ulimit -u, or its container's), or set SHARDPREP_THREADS=1."
        ) from error
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            cure = "Free some space and run the same command again: it keeps what is written."
        elif error.errno in (errno.EMFILE, errno.ENFILE):
            cure = (
                "Each thread opens a file for each rank. Raise the limit with `ulimit -n`, or set "
                "SHARDPREP_THREADS=1, and run the same command again."
            )
        elif error.errno == errno.EFBIG:
            cure = (
                "The file system, or `ulimit -f`, limits the size of a file. Write to another "
                "disk, raise the limit, or make smaller parts with --max-part-size."
            )
        elif error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            cure = "Change its permissions or use another path."
        else:
            cure = "Check the path and the disk, then run the same command again."
        where = f"{error.filename}: " if error.filename else ""
        raise ShardprepError(f"{where}{error.strerror or error}. {cure}") from error


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ShardprepError(
            f"This needs {error.name}, which is not installed. Install shardprep with its "
            f"[{extra}] extra: in a checkout, pip install '.[{extra}]'."
        ) from None


def require_extra(
    extra: str, modules: Iterable[str] = ("torch", "transformers", "deepspeed")
) -> None:
    """Without importing them."""
    with needing_extra(extra):
        for module in modules:
            if find_spec(module) is None:
                raise ModuleNotFoundError(name=module)
