"""Byte counts as people write them."""

import re

from shardprep.base.errors import UsageError

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_size(size: int | str, option: str) -> int:
    """`5GB` is 5 * 10**9 bytes and `5GiB` is 5 * 2**30."""
    count = size if isinstance(size, int) else 0
    if found := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?)b?|b)", str(size).lower()):
        count = int(float(found[1]) * (1024 if found[3] else 1000) ** _POWERS[found[2] or ""])
    if count <= 0:
        raise UsageError(f"{option} {size} is not a size. Write it like 500MB, 24GB or 80GiB.")
    return count


def format_size(count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"
