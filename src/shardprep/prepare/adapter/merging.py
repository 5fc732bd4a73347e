"""Applies an adapter in the order that peft's layers see it: whole tensors, rows, then LoRAs."""

from shardprep.base.dtypes import FLOATS
from shardprep.base.errors import ShardprepError, some_of
from shardprep.base.messages import say
from shardprep.prepare.adapter.keys import Sorted
from shardprep.prepare.adapter.low_rank import add_loras, target_of
from shardprep.prepare.adapter.model import BaseModel
from shardprep.prepare.adapter.settings import LoraConfig
from shardprep.prepare.adapter.targets import check_complete, drop_untargeted
from shardprep.prepare.matching import check_fit
from shardprep.tensors.lora import WithRows
from shardprep.tensors.rows import row_range
from shardprep.tensors.tensor import Tensor

_SAVE_THEM = (
    "If the vocabulary grew in training, save the adapter again with save_embedding_layers=True, "
    "and with the head in modules_to_save. Otherwise give --model the base it was trained on."
)


def merge(model: BaseModel, found: Sorted, settings: LoraConfig) -> None:
    _check_places(model, found, settings)
    drop_untargeted(model, found, settings)
    check_complete(model, found, settings)
    if (size := _vocabulary(model, found, settings)) != model.vocabulary:
        say(f"{settings.label} takes the vocabulary from {model.vocabulary} to {size} tokens.")
        model.resize(size)
    _replace(model, found.base, ties_hold=True)
    _replace(model, found.copies, ties_hold=settings.keeps_ties)
    _replace_rows(model, found.tokens, settings)
    if short := [name for name in model.tensors if model.tensors[name].shape != model.shape(name)]:
        raise _lacks_rows(settings, short, size)
    add_loras(model, found.loras, settings)
    model.untie_if_changed()


def _check_places(model: BaseModel, found: Sorted, settings: LoraConfig) -> None:
    keys = [*found.base, *found.copies, *(f"{module}.weight" for module in found.tokens)]
    keys += [target_of(model, module, settings)[0] for module in found.loras]
    if not (strays := [key for key in keys if not model.matrices(key)]):
        return
    cause = f"holds {some_of(strays)}, with no place in this model"
    if settings.task in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS") and not any(
        key in strays for key in keys[len(found.base) + len(found.copies) :]
    ):
        raise settings.refusal(f"{cause}: it was trained with a head for {settings.task}")
    raise settings.refusal(cause, f"Give --model its base, {settings.base:.200}.")


def _vocabulary(model: BaseModel, found: Sorted, settings: LoraConfig) -> int:
    """That of its own embeddings, or else enough for the tokens that it trained."""
    tables, width = model.tables, model.shape(model.blueprint.embedding_weight)[1:]
    for key, tensor in (found.base | found.copies).items():
        if model.find(key) in tables and tensor.shape[1:] == width and tensor.rows:
            return tensor.rows
    trained = (module for module in found.tokens if model.find(f"{module}.weight") in tables)
    return max([model.vocabulary, *(i + 1 for module in trained for i in settings.tokens(module))])


def _replace(model: BaseModel, tensors: dict[str, Tensor], ties_hold: bool) -> None:
    new: dict[str, Tensor] = {}
    for key, tensor in tensors.items():
        shape, firsts = model.matrices(key) or ((), {})
        check_fit(f"The adapter's {key}", tensor, shape)
        for name, row in firsts.items():
            is_whole = model.shape(name) == shape
            new[name] = tensor if is_whole else row_range(tensor, row, model.shape(name)[0])
    for name in list(new) if ties_hold else ():
        others = (other for other in model.partners(name) if other not in new)
        new |= {other: new[name] for other in others if model.were_one(name, other)}
    model.tensors |= new


def _replace_rows(model: BaseModel, tokens: dict[str, Tensor], settings: LoraConfig) -> None:
    """The embedding's rows are also those of a tied head, unless that has some of its own."""
    modules = {model.find(f"{module}.weight") or "": module for module in tokens}
    if (embedding := model.blueprint.embedding_weight) in modules:
        modules = dict.fromkeys(model.partners(embedding), modules[embedding]) | modules
    made: dict[tuple[str, Tensor], Tensor] = {}
    for name, module in modules.items():
        old, shape, indices = model.tensors[name], model.shape(name), settings.tokens(module)
        values = tokens[module]
        fits = values.dtype in FLOATS and values.shape == (len(indices), *shape[1:2])
        if not (fits and len(shape) == 2 and all(0 <= index < shape[0] for index in indices)):
            cure = "Check that --model is the base it was trained on."
            raise settings.refusal(f"has trained tokens that do not fit {module}", cure)
        if sum(index >= old.rows for index in set(indices)) < shape[0] - old.rows:
            raise _lacks_rows(settings, [name], shape[0])
        rows = WithRows(old, shape[0], indices, values)
        model.tensors[name] = made.setdefault((module, old), rows)


def _lacks_rows(settings: LoraConfig, names: list[str], size: int) -> ShardprepError:
    cause = f"has {size} tokens, but not all the new rows of {some_of(names)}"
    return settings.refusal(cause, _SAVE_THEM)
