"""Models that take images beside text."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from shardprep.families.blocks import towers
from shardprep.families.blueprint import Blueprint
from shardprep.families.configs.config import Config


@dataclass(frozen=True)
class Multimodal:
    """A text model, which is cut, beside a vision tower, which is copied."""

    tower: Callable[[Blueprint, Config, Config, int], None]
    vision: Mapping[str, str]  # bare prefix -> its usual spelling
    text_owns_head: bool = False  # then text_config says whether it is tied, not the top level
    text_prefix: str = "language_model."
    text_body: str = "model"
    aliases: Mapping[str, str] = field(default_factory=dict)


_PROJECTOR = {"multi_modal_projector.": "multi_modal_projector."}
_TOWER = {"vision_tower.vision_model.": "vision_tower."}
_QWEN_VISION = Multimodal(
    towers.qwen_tower,
    {"visual.": "model.visual."},
    text_prefix="",
    text_body="model.language_model",
)

MULTIMODAL: dict[str, Multimodal] = {
    "gemma3": Multimodal(
        towers.gemma3_tower,
        {"vision_tower.": "vision_tower.vision_model.", **_PROJECTOR},
        aliases=_TOWER,
    ),
    "llama4": Multimodal(
        towers.llama4_tower, {"vision_model.": "vision_model.", **_PROJECTOR}, text_owns_head=True
    ),
    "mistral3": Multimodal(
        towers.mistral3_tower, {"vision_tower.": "vision_tower.", **_PROJECTOR}, aliases=_TOWER
    ),
    "qwen3_5": _QWEN_VISION,
    "qwen3_5_moe": _QWEN_VISION,
}
