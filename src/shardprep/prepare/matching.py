"""Pairs a checkpoint's tensors with a blueprint. Each is used, dropped by a rule, or an error."""

from collections.abc import Mapping

import numpy as np

from shardprep.axes import shape_of
from shardprep.cuts import Shape
from shardprep.dtypes import FLOATS, as_bits
from shardprep.errors import ShardprepError, some_of
from shardprep.families.blueprint import Blueprint, Weight
from shardprep.families.names import bare, is_stale_buffer
from shardprep.tensor import Tensor
from shardprep.views.rows import row_range


def match(model: Blueprint, stored: Mapping[str, Tensor], hint: str = "") -> dict[str, Tensor]:
    """Every weight by its usual name, in the blueprint's order. Absent tied ones are filled in."""
    spellings: dict[str, str] = {}
    for name in stored:
        if (other := spellings.setdefault(bare(name), name)) != name:
            raise ShardprepError(
                f"The checkpoint holds both {other} and {name}, two names for one tensor. "
                "Remove the files of the older save."
            )
    unused = dict(spellings)
    found: dict[str, Tensor] = {}
    for name, weight in model.weights.items():
        if (key := bare(name)) in spellings:
            found[name] = check_fit(spellings[key], stored[spellings[key]], shape_of(weight.axes))
            del unused[key]
        elif weight.stack and (key := bare(weight.stack.name)) in spellings:
            found[name] = _unstack(spellings[key], stored[spellings[key]], weight)
            unused.pop(key, None)
    # Either of a tied pair may be the one that was saved.
    for name, source in model.tied.items():
        if name in found:
            found.setdefault(source, found[name])
    for name, source in model.tied.items():
        if source in found:
            found.setdefault(name, found[source])

    copies, strays = _sort_leftovers(model, {key: stored[name] for key, name in unused.items()})
    missing = [name for name in model.weights if name not in found and name not in model.tied]
    if model.copied and not copies:
        missing.append(f"{next(iter(model.copied.values()))}*")
    problems = [f"lacks {some_of(missing)}"] if missing else []
    if strays:
        problems.append(f"holds {some_of([unused[key] for key in strays])}, with no place in it")
    if problems:
        raise ShardprepError(
            f"For the model that config.json describes, the checkpoint {' and '.join(problems)}. "
            + (hint or "Check that the config and all the weight files come from the same save.")
        )
    return {name: found[name] for name in model.weights} | copies


def check_fit(name: str, tensor: Tensor, expected: Shape) -> Tensor:
    if tensor.shape != expected:
        raise ShardprepError(
            f"{name} has shape {list(tensor.shape)}, but config.json implies {list(expected)}. "
            "Use the config that was saved with these weights (after adding tokens, its "
            "vocab_size must be the new one)."
        )
    if tensor.dtype not in FLOATS:
        raise ShardprepError(
            f"{name} is stored as {tensor.dtype}, so the checkpoint is quantized in a way that "
            "shardprep cannot cut. Split the unquantized model instead."
        )
    return tensor


def _unstack(name: str, stacked: Tensor, weight: Weight) -> Tensor:
    assert weight.stack
    rows, columns = shape_of(weight.axes)
    per_expert = 2 if weight.stack.name.endswith("gate_up_proj") else 1
    check_fit(name, stacked, (weight.stack.length // per_expert, rows * per_expert, columns))
    return row_range(stacked, weight.stack.index_in_stack * rows, rows)


def _sort_leftovers(
    model: Blueprint, leftovers: dict[str, Tensor]
) -> tuple[dict[str, Tensor], list[str]]:
    copies, strays, ignored = {}, [], tuple(model.ignored)
    for key in sorted(leftovers):
        if is_stale_buffer(key) or key.startswith(ignored):
            continue
        prefix = next((prefix for prefix in model.copied if key.startswith(prefix)), None)
        if prefix is None:
            strays.append(key)
        else:
            tensor = check_fit(key, leftovers[key], leftovers[key].shape)
            copies[model.copied[prefix] + key.removeprefix(prefix)] = tensor
    return copies, strays


def same_values(first: Tensor, second: Tensor, thorough: bool = True) -> bool:
    """transformers ties a pair that was stored twice only if the two are equal."""
    if first is second:
        return True
    if not thorough:
        first, second = (row_range(t, 0, min(t.rows, 2)) for t in (first, second))
    for ours, theirs in zip(first.blocks(), second.blocks(), strict=True):
        if first.dtype != second.dtype:
            ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        if not np.array_equal(as_bits(ours), as_bits(theirs)):
            return False
    return True
