"""Tries a row of the table on a model type, for tests/check_family.py."""

import copy
import dataclasses
import io
import re
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from typing import NamedTuple
from unittest import mock

import torch
import transformers

import shardprep
from shardprep import families
from shardprep.families.configs import schema
from shardprep.families.table import FAMILIES
from shardprep.geometry.axes import shape_of
from support.models import (
    auto_class,
    logits_of,
    model_with_random_weights,
    plain_model,
    relative_error,
    tokens_of,
)
from support.ranks import outputs_of
from support.tiny.mixtures import EXPERTS, INDEXER, LATENT, LOCAL, ROUTED
from support.tiny.sizes import TWO_GROUPS

_SIZES = {**LATENT, **INDEXER, **LOCAL, **EXPERTS, **ROUTED, **TWO_GROUPS}
_SIZES |= {"head_dim": 8, "sliding_window": 6, "num_hidden_layers": 6}  # room for any pattern


def shrunk(model_type):
    """The type's default config, with each size that it has made tiny."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    keys = {field.name for field in dataclasses.fields(config_class)}
    sizes = _SIZES | ({"num_key_value_heads": 10} if "kv_lora_rank" in keys else {})
    keys |= {*config_class.attribute_map}
    return {"model_type": model_type} | {key: sizes[key] for key in sizes if key in keys}


class Borrowed(NamedTuple):
    """Another type's row, for a type that has none."""

    model_type: str
    row: str
    schemas: dict  # as record_transformers.py would record them


@contextmanager
def _in_the_table(borrowed):
    with ExitStack() as stack:
        if borrowed:
            entries = {f"config {name}": entry for name, entry in borrowed.schemas.items()}
            row = {borrowed.model_type: FAMILIES[borrowed.row]}
            stack.enter_context(mock.patch.dict(schema._record(), entries))
            stack.enter_context(mock.patch.dict(FAMILIES, row))
            stack.enter_context(mock.patch.object(families, "SUPPORTED", list(FAMILIES)))
        yield


class Fit(NamedTuple):
    values: dict
    borrowed: Borrowed | None
    no_rule: list[str]  # the model's tensors that the row lacks, or gives another shape
    not_in_model: list[str]

    @property
    def faults(self):
        return len(self.no_rule) + len(self.not_in_model)

    @property
    def summary(self):
        row = f"no row; with that of {self.borrowed.row}, " if self.borrowed else ""
        extra = f", and {len(self.not_in_model)} in the row are not in the model"
        return f"{row}{len(self.no_rule)} kinds of tensor have no rule" + extra * bool(
            self.not_in_model
        )

    @property
    def report(self):
        lines = [f"no rule: {name}" for name in self.no_rule]
        lines += [f"not in the model: {name}" for name in self.not_in_model]
        return "\n  ".join([self.summary, *lines])


def _config(values):
    return transformers.AutoConfig.for_model(**copy.deepcopy(values))


def _shapes_in_transformers(values):
    config = _config(values)
    with torch.device("meta"):
        model = auto_class(config).from_config(config)
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def shapes_in_the_model(blueprint):
    """By bare name, with the experts stacked."""
    shapes = {}
    for name, weight in blueprint.weights.items():
        shape = shape_of(weight.axes)
        if stack := weight.stack:
            name, rows = stack.name, shape[0] * stack.length // stack.experts
            shape = (stack.experts, rows, *shape[1:])
        shapes[blueprint.bare(name)] = shape
    return shapes


def fit_of(values, borrowed=None, shapes=None):
    shapes = shapes or _shapes_in_transformers(values)
    with _in_the_table(borrowed):
        blueprint = families.describe(values)
    theirs = {blueprint.bare(name): shape for name, shape in shapes.items()}
    theirs = {n: shape for n, shape in theirs.items() if not n.startswith(tuple(blueprint.copied))}
    ours = shapes_in_the_model(blueprint)

    def kinds(names):
        return sorted({re.sub(r"\.\d+\.", ".*.", name) for name in names})

    no_rule = (f"{n} {list(shape)}" for n, shape in theirs.items() if ours.get(n) != shape)
    return Fit(values, borrowed, kinds(no_rule), kinds(ours.keys() - theirs.keys()))


def best_fit(values, schemas):
    shapes, fits = _shapes_in_transformers(values), []
    for row in FAMILIES:
        with suppress(Exception):  # the row reads a key that this type lacks
            fits.append(fit_of(values, Borrowed(values["model_type"], row, schemas), shapes))
    return min(fits, key=lambda fit: (fit.faults, len(FAMILIES[fit.borrowed.row].checks)))


def _rank_outputs(borrowed, shards):
    with _in_the_table(borrowed):
        return outputs_of("load", shards)


def compare(fit, launches, folder):
    """A sentence that starts with "right" or "wrong"."""
    model_with_random_weights(_config(fit.values)).save_pretrained(folder)
    plain, errors, are_same = plain_model(folder), [], []
    logits, tokens = logits_of(plain), tokens_of(plain)
    for launch in launches:
        with _in_the_table(fit.borrowed), redirect_stderr(io.StringIO()):
            shards = shardprep.split(folder, launch.size, folder / f"tp{launch.size}")
        for rank_logits, rank_tokens in launch.run(_rank_outputs, fit.borrowed, shards):
            errors.append(relative_error(rank_logits, logits))
            are_same.append(rank_tokens == tokens)
    is_right = all(error < 1e-5 for error in errors) and all(are_same)
    return (
        f"{'right' if is_right else 'wrong'}: the logits are off by {max(errors):.1e}, and the "
        f"greedy tokens {'are the same' if all(are_same) else 'differ'}"
    )
