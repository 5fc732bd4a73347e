"""Chooses tp and stages for vLLM and SGLang, on some nodes of equal GPUs."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import TypedDict

from shardprep.families import context_length
from shardprep.launch.engines import Parallelism, ServingEngine
from shardprep.launch.served_model import ServedModel
from shardprep.launch.stages import Stages
from shardprep.prepare.model import Prepared

CONTEXT_BYTES = 10**9  # the CUDA context and NCCL's buffers
ENGINE_SHARE = 0.15  # of a GPU: what the engines leave free, their activations and their graphs
AMPLE_TOKENS = 32768
MOST_NODES = 64  # of one replica


class Deployment(TypedDict):
    """One way to run a replica."""

    tp: int
    stages: int
    whole_experts: bool
    nodes: int  # of one replica
    engines: list[str]  # that can run it
    rank_bytes: int  # weights on the fullest GPU
    context_tokens: int  # 0 if it does not fit
    replicas: int  # on all the nodes


def parallelism_of(one: Deployment) -> Parallelism:
    return Parallelism(one["tp"], one["stages"], one["whole_experts"], one["nodes"])


def engine_headroom(gpu_bytes: int) -> int:
    return CONTEXT_BYTES + int(ENGINE_SHARE * gpu_bytes)


class NodePlanner:
    def __init__(
        self, prepared: Prepared, model: ServedModel, gpus: int, gpu_bytes: int, tp: int | None
    ) -> None:
        """`gpus` are those of one node. With `tp`, no other is considered."""
        self._model, self._gpus, self._tp = model, gpus, tp
        self._usable = gpu_bytes - engine_headroom(gpu_bytes)
        self.context = context_length(prepared.config) or AMPLE_TOKENS
        self._stages = Stages(model, replace(prepared, carried=None))

    def deployments(self, nodes: int) -> list[Deployment]:
        found = []
        for parallelism in self._candidates(min(nodes, MOST_NODES)):
            tp, stages, whole_experts, span = parallelism
            rooms = defaultdict(list)  # they differ where one holds codes that the other can't
            for engine, staged in self._model.engines.items():
                if staged or stages == 1:
                    room = self._stages.room(parallelism, self._usable, engine.kernels)
                    rooms[room].append(engine.name)
            replicas = nodes * (self._gpus // (tp * stages)) if span == 1 else nodes // span
            found += [
                Deployment(
                    tp=tp,
                    stages=stages,
                    whole_experts=whole_experts,
                    nodes=span,
                    engines=engines,
                    rank_bytes=held,
                    context_tokens=tokens,
                    replicas=replicas if tokens else 0,
                )
                for (held, tokens), engines in rooms.items()
            ]
        return found

    def _candidates(self, nodes: int) -> Iterator[Parallelism]:
        """Every node has the same number of ranks: whole stages, or an equal part of one."""
        model, gpus = self._model, self._gpus
        accepted = [self._tp] if self._tp else model.accepted(nodes * gpus)
        inside = [tp for tp in accepted if tp <= gpus]
        yield from map(model.parallelism, inside)
        for span in range(1, nodes + 1):
            for tp in inside[-2:]:
                if (stages := span * min(gpus // tp, model.layers // span)) > 1:
                    yield model.parallelism(tp, stages, span)
            for tp in accepted[len(inside) :]:
                each = next(n for n in range(2, tp + 1) if tp % n == 0 and tp // n <= gpus)
                if span % each == 0 and span // each <= model.layers:
                    yield model.parallelism(tp, span // each, span)

    def best(
        self, deployments: list[Deployment], engine: ServingEngine | None = None
    ) -> Deployment | None:
        """With ample room if any has it, and otherwise the one with the most."""

        def merit(one: Deployment) -> tuple[int, ...]:
            if one["context_tokens"] < min(self.context, AMPLE_TOKENS):
                return 0, one["context_tokens"]
            # Stages exchange little, so they are what should cross the network, and only that.
            shape = one["nodes"] == 1, one["tp"] <= self._gpus, one["stages"] == 1
            return 1, *shape, one["replicas"], one["tp"], one["context_tokens"]

        usable = [one for one in deployments if not engine or engine.name in one["engines"]]
        return max((one for one in usable if one["context_tokens"]), key=merit, default=None)

    def fewest_nodes(self) -> int | None:
        fitting = (one for one in self.deployments(MOST_NODES) if one["context_tokens"])
        return min((one["nodes"] for one in fitting), default=None)

    def node_reads(self, deployment: Deployment) -> list[int]:
        return self._stages.node_reads(parallelism_of(deployment))
