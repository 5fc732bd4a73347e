"""What a row of the table says."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from shardprep.families.blueprint import Blueprint
from shardprep.families.configs.config import Config
from shardprep.families.configs.rotary import Rotary


@dataclass(frozen=True)
class Family:
    describe: Callable[[Blueprint, Config], None]
    # By target dtype: a pattern for the tensors that transformers refuses to round to it.
    never_rounded: Mapping[str, str] = field(default_factory=dict)
    checks: tuple[Callable[[Config], None], ...] = ()  # beyond those in rules.py
    rotary: Rotary = Rotary()  # noqa: RUF009 (frozen)
    returns_tuples: bool = False  # whether it runs with return_dict off
    token_head: str = "score"  # the module that its token classifier adds
    ignored: tuple[str, ...] = ()  # as in `Blueprint`
    aliases: Mapping[str, str] = field(default_factory=dict)  # as in `Aliases`
    context_key: str = "max_position_embeddings"  # with no such key, the context has no limit


@dataclass(frozen=True)
class Multimodal:
    """A text model, which is cut, beside a vision tower, which is copied."""

    tower: Callable[[Blueprint, Config, Config, int], None]
    vision: Mapping[str, str]  # bare prefix -> its usual spelling
    text_owns_head: bool = False  # then text_config says whether it is tied, not the top level
    text_prefix: str = "language_model."
    text_body: str = "model"
    aliases: Mapping[str, str] = field(default_factory=dict)
