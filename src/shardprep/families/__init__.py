"""From a config to a blueprint. Nothing here knows of checkpoints' files or of torch."""

from collections.abc import Mapping
from typing import Any

from shardprep.base.errors import ShardprepError
from shardprep.families.blocks.llama_like import LlamaLike
from shardprep.families.blueprint import Blueprint
from shardprep.families.configs.config import Config, model_type_of
from shardprep.families.configs.mending import mended_text_config
from shardprep.families.configs.quirks import padding_is_a_token
from shardprep.families.configs.rotary import Rotary, check_rotary
from shardprep.families.configs.rules import check_fields, check_model, layers_are_alike
from shardprep.families.configs.schema import known
from shardprep.families.names import Aliases
from shardprep.families.table import FAMILIES
from shardprep.families.table.multimodal import MULTIMODAL, Multimodal
from shardprep.families.tasks import blank_blueprint, head_shapes, unknown_class
from shardprep.geometry.axes import shape_of

SUPPORTED = sorted([*FAMILIES, *MULTIMODAL])


def configs_of(values: Mapping[str, Any]) -> tuple[Config, Config]:
    """The whole model's config and the text model's, which are one unless it is multimodal."""
    model_type = model_type_of(values)
    if model_type not in SUPPORTED:
        raise _unsupported(model_type, has_code="auto_map" in values)
    config = Config(values, model_type)
    if model_type not in MULTIMODAL:
        return config, config
    if not isinstance(values.get("text_config"), dict):
        raise ShardprepError("config.json has no text_config. Restore it from the original model.")
    text = config.part("text_config")
    family = FAMILIES.get(text.model_type) if text else None
    if not (text and family and isinstance(family.describe, LlamaLike)):
        raise _unsupported(values["text_config"].get("model_type"), has_code=False)
    return config, text


def describe(values: Mapping[str, Any]) -> Blueprint:
    """Refuses only what it can't describe, so that any shards that exist can be read."""
    config, text = configs_of(values)
    blueprint, family = blank_blueprint(config), FAMILIES[text.model_type]
    blueprint.bare = Aliases(tuple(family.aliases.items()))
    if wrapper := MULTIMODAL.get(config.model_type):
        blueprint.bare = Aliases((*blueprint.bare.pairs, *wrapper.aliases.items()))
        assert isinstance(family.describe, LlamaLike)
        text_ties = text.flag("tie_word_embeddings")
        blueprint.tie_head = text_ties if wrapper.text_owns_head else blueprint.tie_head
        blueprint.expects_own_head = not (text_ties or values.get("tie_word_embeddings"))
        blueprint.prefix = wrapper.text_prefix
        blueprint.copied.update(wrapper.vision)
        family.describe(blueprint, text, wrapper.text_body)
    else:
        blueprint.never_rounded = family.never_rounded
        blueprint.ignored += family.ignored
        family.describe(blueprint, config)
    return blueprint


def context_length(values: Mapping[str, Any]) -> int | None:
    _, text = configs_of(values)
    return text.size(FAMILIES[text.model_type].context_key, otherwise=0, least=0) or None


def mended(values: Mapping[str, Any]) -> dict[str, Any]:
    """The config that transformers is given."""
    config, text = configs_of(values)
    given = mended_text_config(text)
    return dict(given) if text is config else {**values, "text_config": given}


def vet(blueprint: Blueprint, values: Mapping[str, Any]) -> None:
    """Refuses what would not load or run, and adds the shapes of what is only copied."""
    config, text = configs_of(mended(values))
    family = FAMILIES[text.model_type]
    if blueprint.obstacle:
        raise blueprint.obstacle
    if blueprint.auto_class not in config.schema.classes:
        raise ShardprepError(unknown_class(config))
    for part in (config, *filter(None, map(config.part, config.schema.parts))):
        check_fields(part)
        if part.given is not text.given:
            layers_are_alike(part)
        check_rotary(part, family.rotary if part.given is text.given else Rotary())
    for check in family.checks:
        check(text)
    if isinstance(family.describe, LlamaLike):
        padding_is_a_token(text)
    blueprint.copy_shapes = head_shapes(blueprint, config, family.token_head)
    if wrapper := MULTIMODAL.get(config.model_type):
        _describe_tower(blueprint, wrapper, config, text)
    check_model(blueprint, config, text, family.returns_tuples)
    for check in family.layer_checks:
        check(text)


def _describe_tower(
    blueprint: Blueprint, wrapper: Multimodal, config: Config, text: Config
) -> None:
    vision = config.part("vision_config")
    if vision and vision.model_type == config.schema.parts["vision_config"].model_type:
        tower = Blueprint(tie_head=False)
        wrapper.tower(tower, config, vision, text.size("hidden_size"))
        blueprint.activations |= tower.activations
        blueprint.copy_shapes |= {name: shape_of(w.axes) for name, w in tower.weights.items()}
    else:  # another model's tower, which only loading can check
        blueprint.copy_shapes = {}


def _unsupported(model_type: object, has_code: bool) -> ShardprepError:
    if has_code and model_type not in known("model_types"):
        cause = (
            f"Model type {model_type!r:.80} needs the repository's own code (auto_map), which "
            "shardprep never runs. Use a copy converted to transformers' built-in classes."
        )
    elif model_type is None:
        cause = "config.json has no model_type. Restore it from the original model."
    else:
        cause = f"Model type {model_type!r:.80} is not supported."
    return ShardprepError(f"{cause} Supported types: {', '.join(SUPPORTED)}.")
