"""What the ranks of each stage hold in vLLM and SGLang, and what a node reads to fill them.

The engines give spare layers to different stages, and some of their classes build the embedding
and the head in every stage. So each figure is the larger of the two engines', and counts whatever
is outside the layers in every stage.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache
from math import prod
from typing import NamedTuple

from shardprep.base.dtypes import WIDTH
from shardprep.encodings.encoding import target_of
from shardprep.geometry.axes import Axes, Even, cut_of, shape_of
from shardprep.geometry.cuts import pieces_of
from shardprep.geometry.reads import plan_reads, selection_of
from shardprep.launch.eight_bits import Kernels, weight_objection
from shardprep.launch.engines import ENGINES, Parallelism
from shardprep.launch.served_model import ServedModel, experts_module
from shardprep.layouts.engines.shares import Interval, equal_axes, is_vocabulary
from shardprep.prepare.model import Prepared

_FLOAT_BYTES = 2  # unless told otherwise, the engines run a float32 model in 16 bits


class _TensorClass(NamedTuple):
    dtype: str
    stored: Axes
    wanted: Axes  # as the engines cut them
    experts: str  # "one" for a routed expert's tensor, "all" for a stack of them, or else empty
    codes: str  # of `--quantize`: "packed" if an engine may keep them, or else "floats"


class Stages:
    def __init__(self, model: ServedModel, prepared: Prepared) -> None:
        contents, self._floats = prepared.contents(), prepared.stored_dtype
        self._model, self._blueprint = model, contents.blueprint
        self._layers = defaultdict[int | None, Counter[_TensorClass]](Counter)
        self._quantize = prepared.quantize or ""
        codes = {
            name: "floats"
            if weight_objection(name, target_of(name, self._blueprint.weights[name]))
            else "packed"
            for name in (contents.encodings if prepared.quantize else ())
        }
        counts = Counter(
            (
                model.layer_of(name),
                dtype,
                axes,
                self._experts_in(name),
                self._is_table(name, axes),
                codes.get(name, ""),
            )
            for name, dtype, axes in contents.tensors
        )
        for (layer, dtype, axes, experts, is_table, coded), count in counts.items():
            wanted = equal_axes("", axes)
            if is_table:
                wanted = Interval(0, shape_of(axes)[0], model.padded_vocabulary), *axes[1:]
            self._layers[layer][_TensorClass(dtype, axes, wanted, experts, coded)] += count
        self._held = cache(self._held_by_layer)

    def _experts_in(self, name: str) -> str:
        module = experts_module(self._blueprint, name)
        return module and ("one" if name[len(module) + 1].isdigit() else "all")

    def _is_table(self, name: str, axes: Axes) -> bool:
        """Whether it has a row for each token."""
        if not (is_vocabulary(self._blueprint, name) and axes and isinstance(axes[0], Even)):
            return False
        return axes[0].size <= self._model.padded_vocabulary

    def _by_layer(self, size: Callable[[_TensorClass], float]) -> Counter[int | None]:
        size = cache(size)
        return Counter(
            {
                layer: round(sum(size(kind) * count for kind, count in kinds.items()))
                for layer, kinds in self._layers.items()
            }
        )

    def _held_by_layer(
        self, tp: int, whole_experts: bool, kernels: Kernels | None
    ) -> tuple[Counter[int | None], Counter[int | None]]:
        """A rank's bytes of weights, and of one token's keys and values."""

        def held(kind: _TensorClass) -> float:
            width = _FLOAT_BYTES if kind.dtype == self._floats else WIDTH[kind.dtype]
            shape = shape_of(kind.stored)
            if kind.codes and not (kernels and self._fits(kind, tp, whole_experts, kernels)):
                width = _FLOAT_BYTES
            if whole_experts and kind.experts:
                return prod(shape) * width / tp
            return max(pieces_of(shape, cut_of(kind.wanted, tp), tp).sizes) * width

        cached = Counter[int | None]()
        for module, one in self._blueprint.attentions.items():
            values = -(-one.heads.key_value // tp) * one.cached_per_head + one.cached_on_every_rank
            cached[self._model.layer_of(f"{module}.")] += values * _FLOAT_BYTES
        return self._by_layer(held), cached

    def _fits(self, kind: _TensorClass, tp: int, whole_experts: bool, kernels: Kernels) -> bool:
        if kind.codes != "packed" or kernels.class_objection(self._model.architecture):
            return False
        shape = shape_of(kind.stored)
        cut = cut_of(kind.wanted, 1 if whole_experts and kind.experts else tp)
        share = pieces_of(shape, cut, tp).shapes[0] if cut else shape
        if not kind.experts:
            return not kernels.linear_misfit(*share)
        hidden, width = share if isinstance(kind.stored[0], int) else share[::-1]
        return not kernels.experts_misfit(self._quantize, hidden, width)

    def room(self, parallelism: Parallelism, usable: int, kernels: Kernels) -> tuple[int, int]:
        """The fullest GPU's weights, and the tokens that fit."""
        tp, _, whole_experts, _ = parallelism
        weights, cached = self._held(tp, whole_experts, kernels if self._quantize else None)
        stages = [
            (_in_stage(weights, layers), _in_stage(cached, layers))
            for engine in ENGINES
            for layers in engine.stage_layers(self._model.layers, parallelism.stages)
        ]
        tokens = min((usable - held) // max(1, each) for held, each in stages)
        return max(held for held, _ in stages), max(0, tokens)

    def node_reads(self, parallelism: Parallelism) -> list[int]:
        """For each node of a replica, from shards that were split for its tp."""
        tp, stages, whole_experts, nodes = parallelism
        each, reads = tp * stages // nodes, []

        @cache
        def by_layer(ranks: range) -> Counter[int | None]:
            return self._by_layer(lambda kind: _read(kind, tp, ranks, whole_experts))

        runs = [engine.stage_layers(self._model.layers, stages) for engine in ENGINES]
        for start in range(0, tp * stages, each):
            first, last = start // tp, (start + each - 1) // tp
            sizes = by_layer(range(start % tp, start % tp + min(each, tp)))
            reads.append(max(_in_stage(sizes, range(r[first].start, r[last].stop)) for r in runs))
        return reads


def _in_stage(sizes: Counter[int | None], layers: range) -> int:
    return sizes[None] + sum(sizes[layer] for layer in layers)


def _read(kind: _TensorClass, tp: int, ranks: range, whole_experts: bool) -> float:
    """The stored bytes that these ranks touch. A piece that several of them want counts once."""
    shape, cut, width = shape_of(kind.stored), cut_of(kind.stored, tp), WIDTH[kind.dtype]
    shares = pieces_of(shape, cut, tp).sizes
    if len(ranks) == tp or cut is None:
        return sum(shares[rank] for rank in ranks) * width
    if whole_experts and kind.experts == "one":
        return sum(shares) * width * len(ranks) / tp
    wanted = {r: selection_of(shape, cut_of(kind.wanted, tp), r) for r in ranks}
    if whole_experts and kind.experts:
        run = shape[0] * ranks.start // tp, shape[0] * ranks.stop // tp
        wanted = {ranks.start: ((run,), *selection_of(shape)[1:])}
    whole = {rank for rank in wanted if wanted[rank] == selection_of(shape, cut, rank)}
    pieces = {
        (run.rank, run.block + index): size
        for rank in wanted.keys() - whole
        for run in plan_reads(shape, cut, tp, wanted[rank], rank, prod(shape))
        for index, size in enumerate(run.sizes)
        if run.rank not in whole
    }
    return (sum(shares[rank] for rank in whole) + sum(pieces.values())) * width
