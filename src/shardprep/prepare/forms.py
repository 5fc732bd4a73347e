"""Converts between what a checkpoint stores and what the model holds, by a blueprint's forms."""

from collections.abc import Mapping, Sequence
from itertools import chain

from shardprep.families.blueprint import Blueprint
from shardprep.families.forms import Decays, Form, Fused, InterleavedQkv, Renamed, Separate, Stacked
from shardprep.geometry.cuts import Shape, matrix_shape
from shardprep.prepare.matching import check_fit
from shardprep.storage.files import Extent, start_of
from shardprep.tensors.cast import cast
from shardprep.tensors.decays import decay_tables
from shardprep.tensors.rows import Joined, Regrouped, row_range
from shardprep.tensors.tensor import Tensor
from shardprep.tensors.transposed import Transposed


def as_described(blueprint: Blueprint, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A weight that is stored in both forms, or in part, is left for matching to report."""
    tensors = dict(stored)
    spellings = {blueprint.bare(name): name for name in stored} if blueprint.forms else {}
    for form in blueprint.forms:
        if isinstance(form, Decays):
            for table, tensor in decay_tables(form.heads, form.block_size, form.depth).items():
                if blueprint.bare(name := f"{form.module}.{table}") not in spellings:
                    tensors[name], tensor.extent = tensor, _nowhere(stored)
            continue
        sources, names = _sides(form)
        keys = [blueprint.bare(name) for name in sources]
        if all(key in spellings for key in keys) and not any(
            blueprint.bare(name) in spellings for name in names
        ):
            given = {spellings[key]: tensors.pop(spellings[key]) for key in keys}
            tensors.update(zip(names, _converted(form, given), strict=True))
    return tensors


def as_usually_stored(blueprint: Blueprint, described: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What `from_pretrained` reads. Each stored tensor takes the place of its first weight."""
    replaced: dict[str, list[tuple[str, Tensor]]] = {}
    for form in blueprint.forms:
        if isinstance(form, Decays):
            continue
        sources, names = _sides(form)
        if all(name in described for name in names):
            restored = _restored(form, {name: described[name] for name in names})
            replaced |= {name: [] for name in names}
            replaced[names[0]] = list(zip(sources, restored, strict=True))
    return dict(chain.from_iterable(replaced.get(n, [(n, t)]) for n, t in described.items()))


def _nowhere(stored: Mapping[str, Tensor]) -> Extent | None:
    return start_of(next((tensor.extent for tensor in stored.values()), None))


def _sides(
    form: Renamed | Stacked | Fused | Separate | InterleavedQkv,
) -> tuple[Sequence[str], ...]:
    """The checkpoint's names and the blueprint's."""
    stored = form.stored if isinstance(form, Separate) else [form.stored]
    return stored, [form.name] if isinstance(form, Renamed | Separate) else form.names


def _converted(form: Form, given: dict[str, Tensor]) -> list[Tensor]:
    name, tensor = next(iter(given.items()))
    match form:
        case Stacked():
            return _unstacked(form, name, tensor)
        case Fused():
            whole = (sum(shape[0] for shape in form.shapes), *form.shapes[0][1:])
            return _parts(check_fit(name, tensor, whole), form.shapes)
        case Separate():  # matching checks how many rows they have in all
            rest = form.shapes[0][1:]
            return [_joined({n: check_fit(n, t, (t.rows, *rest)) for n, t in given.items()})]
        case InterleavedQkv():
            third = (form.shape[0] // 3, *form.shape[1:])
            query, key, value = _parts(check_fit(name, tensor, form.shape), [third] * 3)
            return [*(Regrouped(part, form.head_size // 2, 2) for part in (query, key)), value]
    return [tensor]


def _restored(form: Form, given: dict[str, Tensor]) -> list[Tensor]:
    tensor = next(iter(given.values()))
    match form:
        case Stacked():
            return [_joined(given, form.shape)]
        case Fused():
            return [_joined(given)]
        case Separate():
            return _parts(tensor, form.shapes)
        case InterleavedQkv():
            woven = {n: Regrouped(given[n], 2, form.head_size // 2) for n in form.names[:2]}
            return [_joined(given | woven)]
    return [tensor]


def _unstacked(form: Stacked, name: str, stack: Tensor) -> list[Tensor]:
    experts, rows, columns = form.shape
    each = len(form.names) // experts
    if form.may_be_transposed and rows != columns and stack.shape == (experts, columns, rows):
        check_fit(name, stack, stack.shape)
        turned = (Transposed(row_range(stack, e * columns, columns)) for e in range(experts))
        return [
            part for whole in turned for part in _parts(whole, [(rows // each, columns)] * each)
        ]
    return _parts(check_fit(name, stack, form.shape), [(rows // each, columns)] * len(form.names))


def _parts(whole: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    parts, start = [], 0
    for shape in shapes:
        part = row_range(whole, start, matrix_shape(shape)[0])
        parts.append(part if part.shape == shape else Joined([part], shape))
        start += part.rows
    return parts


def _joined(parts: Mapping[str, Tensor], shape: Shape | None = None) -> Tensor:
    if len({part.dtype for part in parts.values()}) > 1:
        parts = {name: cast(part, "F32", name) for name, part in parts.items()}
    return Joined(list(parts.values()), shape)
