"""Takes the encoded weights out of the skeleton, and puts them back packed once they are loaded."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from shardprep.base.dtypes import FLOATS
from shardprep.encodings.encoding import target_of
from shardprep.encodings.recognition import spare_names
from shardprep.encodings.stacks import float_encoding, is_routed
from shardprep.families.blueprint import Blueprint, Weight
from shardprep.geometry.axes import cut_of, shape_of
from shardprep.geometry.plan import Entry, Plan
from shardprep.ops.experts import PackedExperts, PackedLlama4Experts
from shardprep.ops.plain import dequantize
from shardprep.ops.weight import PackedWeight, joined
from shardprep.parallel.model.linear import ShardLinear
from shardprep.parallel.model.recorded import as_recorded
from shardprep.parallel.model.repacking import Share, repacked
from shardprep.parallel.model.surgery import mismatch
from shardprep.shards.manifest import Manifest
from shardprep.shards.old_formats import stored_form

_AT_ONCE = 2**26  # elements: repacking a stack takes a few bytes for each

# Gives up the rank's share of a stored tensor, by name.
Take = Callable[[str], Tensor]


class Packing:
    def __init__(
        self, manifest: Manifest, blueprint: Blueprint, rank: int, round_activations: bool
    ) -> None:
        self._manifest, self._rank, self._round_activations = manifest, rank, round_activations
        blueprint, encodings = stored_form(manifest, blueprint)
        self.blueprint = as_recorded(blueprint, encodings, manifest.plan)
        self._encodings = encodings
        # A mixture is packed whole, so its float matrices come along.
        mixtures = {self._mixture(name) for name in encodings} - {None}
        for entry in manifest.plan.entries if mixtures else ():
            if entry.dtype in FLOATS and self._mixture(entry.name) in mixtures:
                own = float_encoding(entry.dtype, entry.shape, entry.name.endswith(".weight"))
                encodings.setdefault(entry.name, own)
        self.member_axes = {
            member_name: member.follow(self._share(name).axes)
            for name, encoding in encodings.items()
            for member_name, member in zip(encoding.names(name), encoding.members, strict=True)
        }
        names = (entry.name for entry in manifest.plan.entries)
        # The stored tensors that are no tensors of the model.
        self.loose = {*self.member_axes, *spare_names(names, self.blueprint, encodings)}
        self._places: list[tuple[Any, str]] = []
        self._steps: list[Callable[[Take], None]] = []

    def logical(self) -> Manifest:
        """As if every weight were stored as floats."""
        manifest, tp = self._manifest, self._manifest.plan.tp
        entries = []
        for entry in manifest.plan.entries:
            if entry.name not in self.loose:
                entries.append(entry)
            axes = self.member_axes.get(entry.name)
            if axes and (entry.shape, entry.cut) != (shape_of(axes), cut_of(axes, tp)):
                raise mismatch(f"{entry.name} is cut for another shape")
        for name, encoding in self._encodings.items():
            axes = self._share(name).axes
            if shape_of(axes) != encoding.shape:
                raise mismatch(f"{name} is {list(encoding.shape)}, not {list(shape_of(axes))}")
            entries.append(Entry(name, manifest.dtype, encoding.shape, cut_of(axes, tp)))
        return replace(manifest, plan=Plan(tp, tuple(entries), ()))

    def empty(self, model: Any, dtype_of: Callable[[str], torch.dtype]) -> None:
        """`dtype_of` gives the type in which the model would hold a tensor."""
        bare, tied = self.blueprint.bare, self._manifest.tied
        paths: dict[str, str] = {bare(name): name for name in model.state_dict()}
        mixtures: dict[str, list[str]] = defaultdict(list)

        def path_of(name: str) -> str:
            if (path := paths.get(bare(name))) is None:
                raise mismatch(f"the model has no {name}")
            return path

        for name in self._encodings:
            if self._mixture(name):
                stack = self.blueprint.weights[name].stack
                mixtures[path_of(stack.name if stack else name)].append(name)
                continue
            owners = [path_of(one) for one in (name, *(a for a, b in tied.items() if b == name))]
            linear = self._as_linear(model, name, owners)
            step = self._fill_linear if linear else self._fill_floats
            places = [_take_out(model, path) for path in owners]
            self._places += places
            self._steps.append(partial(step, name, places, dtype_of(owners[0])))
        for module, stacks in groupby(sorted(mixtures), lambda path: path.rpartition(".")[0]):
            names = {_take_out(model, path)[1]: mixtures[path] for path in stacks}
            top_k = getattr(model.config.get_text_config(), "num_experts_per_tok", 0)
            experts, dtype = model.get_submodule(module), dtype_of(f"{module}.down_proj")
            self._steps.append(partial(self._fill_experts, experts, names, top_k, dtype))

    def hold_places(self, device: torch.device) -> None:
        """DeepSpeed takes every layer to have its weight."""
        for module, attribute in self._places:
            empty = nn.Parameter(torch.empty(0, device=device), requires_grad=False)
            module.register_parameter(attribute, empty)

    def fill(self, take: Take) -> None:
        while self._steps:
            self._steps.pop(0)(take)

    def _mixture(self, name: str) -> str | None:
        if not is_routed(self.blueprint, name):
            return None
        stack = self.blueprint.weights[name].stack
        return (stack.name if stack else name).rpartition(".")[0]

    def _share(self, name: str) -> Share:
        encoding = self._encodings[name]
        weight = self.blueprint.weights.get(name) or Weight(encoding.shape)
        target = target_of(name, weight)
        return Share(encoding, target, weight.axes, self._rank, self._manifest.plan.tp)

    def _as_linear(self, model: Any, name: str, owners: list[str]) -> bool:
        """Routers, embeddings and tied weights are not only multiplied by, and are decoded."""
        path, weight = owners[0].rpartition(".")[0], self.blueprint.weights.get(name)
        module, is_declared = model.get_submodule(path), weight and weight.output_axis is not None
        if len(owners) > 1 or isinstance(module, ShardLinear):
            return len(owners) == 1
        if is_declared or type(module) is nn.Linear:
            transposed = bool(weight and weight.output_axis)
            model.set_submodule(path, ShardLinear(module, transposed, sum_over=None))
            return True
        return False

    def _packed(self, names: Sequence[str], take: Take, dtype: torch.dtype) -> PackedWeight:
        chunks = []
        for share, alike in groupby(names, self._share):
            members, left = share.encoding.members, list(alike)
            count = max(1, _AT_ONCE * share.tp // max(1, prod(share.target.shape)))
            for start in range(0, len(left), count):
                matrices = [
                    {
                        m.role: take(n)
                        for m, n in zip(members, share.encoding.names(name), strict=True)
                    }
                    for name in left[start : start + count]
                ]
                chunk = repacked(share, matrices)
                chunks.append(_as_floats(chunk, dtype) if chunk.kind == "float" else chunk)
        # A stack whose experts differ in their encoding has no packed form.
        whole = joined(chunks, 0) or joined([_as_floats(chunk, dtype) for chunk in chunks], 0)
        assert whole
        return whole

    def _fill_linear(
        self, name: str, places: list[tuple[Any, str]], dtype: torch.dtype, take: Take
    ) -> None:
        weight = self._packed([name], take, dtype)
        places[0][0].pack(weight, dtype, self._round_activations)

    def _fill_floats(
        self, name: str, places: list[tuple[Any, str]], dtype: torch.dtype, take: Take
    ) -> None:
        values = _as_floats(self._packed([name], take, dtype), dtype).codes[0]
        parameter = nn.Parameter(values, requires_grad=False)
        for module, attribute in places:
            module.register_parameter(attribute, parameter)

    def _fill_experts(
        self, module: Any, stacks: dict[str, list[str]], top_k: int, dtype: torch.dtype, take: Take
    ) -> None:
        def packed(names: list[str]) -> Any:
            halves = defaultdict(list)
            for name in sorted(names, key=self._place):
                halves[self._place(name)[0]].append(name)
            weights = [self._packed(half, take, dtype) for half in halves.values()]
            return joined(weights, 1) or tuple(weights)

        down = packed(stacks.pop("down_proj"))
        (up,) = map(packed, stacks.values())
        if hasattr(module, "has_gate"):  # transformers' common interface, which Llama 4 predates
            module.packed = PackedExperts(module, up, down)
        else:
            module.packed = PackedLlama4Experts(module, up, down, top_k)
        module.forward = module.packed.forward

    def _place(self, name: str) -> tuple[int, int]:
        """Gate or up, and then the expert."""
        stack = self.blueprint.weights[name].stack
        expert, half = (
            divmod(stack.index_in_stack, stack.length // stack.experts) if stack else (0, 0)
        )
        return half, expert


def _take_out(model: nn.Module, path: str) -> tuple[Any, str]:
    module, _, attribute = path.rpartition(".")
    owner = model.get_submodule(module)
    owner.register_parameter(attribute, None)
    return owner, attribute


def _as_floats(weight: PackedWeight, dtype: torch.dtype) -> PackedWeight:
    values = weight.codes.to(dtype) if weight.kind == "float" else dequantize(weight, dtype)
    return PackedWeight("float", values, weight.inputs)
