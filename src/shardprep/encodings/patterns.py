"""How quantization configs name modules: whole, in part, by glob, or by `re:` and an expression."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import translate

from shardprep.base.errors import ShardprepError
from shardprep.families.names import Aliases


class Patterns:
    def __init__(self, patterns: Sequence[str], bare: Aliases) -> None:
        plain = [pattern for pattern in patterns if not pattern.startswith("re:")]
        globs = [pattern for pattern in plain if "*" in pattern]
        self._bare, self._names = bare, {bare(pattern.rstrip(".")) for pattern in plain}
        self.has_classes = any(pattern[:1].isupper() for pattern in plain)
        self._expressions = [compiled(p[3:]) for p in patterns if p.startswith("re:")]
        self._glob, self._bare_glob = (
            compiled("|".join(map(translate, own)) or "(?!)") for own in (globs, map(bare, globs))
        )

    def names(self, module: str) -> bool:
        return self._bare(module) in self._names

    def match(self, module: str) -> bool:
        """As compressed-tensors and ModelOpt do: the module itself, under its stored name."""
        expressions = (self._glob, *self._expressions)
        return self.names(module) or any(one.match(module) for one in expressions)

    def cover(self, module: str) -> bool:
        """As the other tools do, between them: also its parents, its ends and its parts."""
        parts = (bare := self._bare(module)).split(".")
        ends = (".".join(parts[start:]) for start in range(len(parts)))
        spellings = (module, bare, f"model.{bare}")
        return (
            not self._names.isdisjoint([*parts, *ends, *parents(bare)])
            or any(map(self._bare_glob.match, [*parents(bare), spellings[2]]))
            or any(one.match(spelling) for one in self._expressions for spelling in spellings)
        )


def parents(module: str) -> Iterator[str]:
    """Itself first."""
    while module:
        yield module
        module = module.rpartition(".")[0]


def compiled(expression: str) -> re.Pattern[str]:
    try:
        return re.compile(expression)
    except (re.error, RecursionError, OverflowError) as error:
        raise ShardprepError(
            f"The quantization config has a bad pattern, {expression:.80} ({error}). Correct it, "
            "or download the checkpoint again."
        ) from None
