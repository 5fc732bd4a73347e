"""Compares an adapter's tensors with the modules that its config targets in this model."""

import re
from collections.abc import Iterator

from shardprep.base.errors import ShardprepError, some_of
from shardprep.base.messages import say
from shardprep.prepare.adapter.keys import Sorted, unwrapped
from shardprep.prepare.adapter.low_rank import LoraTarget, target_of
from shardprep.prepare.adapter.model import BaseModel
from shardprep.prepare.adapter.settings import CONFIG, LoraConfig

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")  # of a layer or an expert


def drop_untargeted(model: BaseModel, found: Sorted, settings: LoraConfig) -> None:
    """peft builds its layers from the config, and skips any tensor that they have no place for."""
    targets = {key: target_of(model, key, settings) for key in found.loras}
    left_out = [key for key, target in targets.items() if not _is_targeted(model, target, settings)]
    if settings.keeps_ties:  # a tied pair then shares the factors of whichever is targeted
        kept = {model.find(targets[key].parameter) for key in targets.keys() - set(left_out)}
        ties = {key: model.partners(model.find(targets[key].parameter) or "") for key in left_out}
        left_out = [key for key in left_out if kept.isdisjoint(ties[key])]
    if left_out and len(left_out) == len(targets):
        cause = f"has factors for {some_of(left_out)}, and its config targets none of them"
        raise settings.refusal(cause, f"Restore its {CONFIG} from the training run.")
    for key in left_out:
        del found.loras[key]
        for name in found.wrapped.get(key, ()):
            found.base.pop(name, None)
    if not settings.has_biases:
        left_out += [f"{k}.lora_B.bias" for k, p in found.loras.items() if p.pop("B.bias", None)]
    if left_out:
        say(
            f"Note: the {CONFIG} of {settings.label} does not target {some_of(left_out)}, so "
            "the adapter's tensors for that are left out, as in peft."
        )


def check_complete(model: BaseModel, found: Sorted, settings: LoraConfig) -> None:
    """peft would leave such a layer untrained, with a warning at most."""
    if not (found.loras or found.copies or found.tokens):
        raise _lacks(settings, "LoRA factors")
    if lacking := list(_without_factors(model, found, settings)):
        raise _lacks(settings, f"factors for {some_of(lacking)}")
    if settings.has_biases and (keys := [k for k, p in found.loras.items() if "B.bias" not in p]):
        raise _lacks(settings, f"lora_bias for {some_of(keys)}")
    if settings.trains_tokens and not found.tokens:
        raise _lacks(settings, "rows for trainable_token_indices")
    if lacking := list(_without_copies(model, found, settings)):
        raise _lacks(settings, f"modules_to_save copy of {some_of(lacking)}")


def _is_targeted(model: BaseModel, target: LoraTarget, settings: LoraConfig) -> bool:
    if target.is_direct:
        return settings.targets_parameter(target.parameter)
    is_table = model.find(target.parameter) in model.tables
    return settings.targets_module(target.parameter.removesuffix(".weight"), is_table)


def _without_factors(model: BaseModel, found: Sorted, settings: LoraConfig) -> Iterator[str]:
    """Patterns go by the names at training time, so each is spelled as the adapter's keys are."""
    bare, weights = model.blueprint.bare, model.blueprint.weights
    held = {bare(t.parameter): t for t in (target_of(model, key, settings) for key in found.loras)}
    alike = {_INDEX.sub("#", key): target for key, target in held.items()}
    prefixes = {
        _top(key): target.parameter.removesuffix(key)
        for key, target in held.items()
        if target.parameter.endswith(key) and _INDEX.search(key)
    }
    names = {bare(name): name for name in weights if name not in model.blueprint.tied}
    for key in (key for key in [*names, *model.stacks] if key not in held):
        weight = weights.get(names.get(key, ""))
        is_linear = weight and weight.output_axis is not None and not weight.stack
        if sibling := alike.get(_INDEX.sub("#", key)):
            target = sibling._replace(parameter=_renumbered(sibling.parameter, key))
        elif _top(key) in prefixes and (not weight or (is_linear and settings.names_modules)):
            target = LoraTarget(prefixes[_top(key)] + key, is_direct=not weight)
        else:
            continue
        if _is_targeted(model, target, settings):
            yield target.parameter.removesuffix(".weight")


def _without_copies(model: BaseModel, found: Sorted, settings: LoraConfig) -> Iterator[str]:
    """In the stacks of layers that the adapter knows: it may have been trained without a tower."""
    bare = model.blueprint.bare
    tops = {_top(bare(unwrapped(key))) for key in (*found.loras, *found.copies)}
    held = {name for key in (*found.copies, *found.base) for name in _holders(model, key)}
    for name in (name for name in model.blueprint.weights if name not in held):
        is_known = _top(key := bare(name)) in tops or not _INDEX.search(key)
        if is_known and settings.trains_a_copy(key) and held.isdisjoint(model.partners(name)):
            yield name


def _holders(model: BaseModel, key: str) -> list[str]:
    return list((model.matrices(key) or ((), {}))[1])


def _top(key: str) -> str:
    return key.partition(".")[0]


def _renumbered(name: str, like: str) -> str:
    indices = iter(_INDEX.findall(like))
    return _INDEX.sub(lambda own: next(indices, own[0]), name)


def _lacks(settings: LoraConfig, what: str) -> ShardprepError:
    return settings.refusal(
        f"has no {what}, which its config calls for in this model",
        f"Give --model the base it was trained on, {settings.base:.200}. If this is that model, "
        f"the adapter is incomplete: save it again, or take those out of its {CONFIG}.",
    )
