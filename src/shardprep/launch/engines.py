"""vLLM and SGLang: the model classes that each has, its stages' layers and its command line."""

import json
import re
from abc import ABC, abstractmethod
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from shardprep.base.shell import command
from shardprep.launch.eight_bits import SGLANG, VLLM, Kernels

_RECORD = Path(__file__).with_name("engines.json")  # by scripts/record_engines.py
_SGLANG_PORT = 20000  # any that is free on the first node


class Parallelism(NamedTuple):
    """Of one replica. Its ranks fill the nodes in order, stage after stage."""

    tp: int
    stages: int = 1
    whole_experts: bool = False  # dealt out among a stage's ranks, and not cut
    nodes: int = 1


class Invocation(NamedTuple):
    model: list[str]  # its folder or Hub id, and the options that say where its weights are
    parallelism: Parallelism
    pools: bool  # it gives embeddings or scores
    may_lack_room: bool = False  # for one sequence of the model's full length


class ServingEngine(ABC):
    name: str
    kernels: Kernels

    @cached_property
    def _record(self) -> dict[str, str | list[str]]:
        return dict(json.loads(_RECORD.read_bytes())[self.name])

    @property
    def release(self) -> str:
        return f"{self.name} {self._record['version']}"

    def has_stages(self, architecture: str, is_tied: bool) -> bool | None:
        """None if it has no class for that architecture."""
        if architecture in self._record["with_stages"]:
            return True
        return False if architecture in self._record["without_stages"] else None

    def stage_layers(self, layers: int, stages: int) -> list[range]:
        each, spare = divmod(layers, stages)
        longer = self._longer_stages(stages, spare)
        ends = list(accumulate(each + (stage in longer) for stage in range(stages)))
        return list(map(range, [0, *ends], ends))

    @abstractmethod
    def _longer_stages(self, stages: int, spare: int) -> range: ...

    @abstractmethod
    def commands(self, run: Invocation) -> dict[str, str]:
        """On several nodes they read the variables HEAD and NODE."""


class _VllmEngine(ServingEngine):
    name = "vLLM"
    kernels = VLLM

    def has_stages(self, architecture: str, is_tied: bool) -> bool | None:
        """It makes a classifier or an embedding model out of any class that generates."""
        stem = re.sub("(ForSequenceClassification|Model)$", "", architecture)
        endings = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
        names = [architecture, *(stem + ending for ending in endings if stem != architecture)]
        for name in names:
            if (found := super().has_stages(name, is_tied)) is not None:
                return found
        return None

    def _longer_stages(self, stages: int, spare: int) -> range:
        return range(stages - 1 - spare, stages - 1)

    def commands(self, run: Invocation) -> dict[str, str]:
        tp, stages, whole_experts, nodes = run.parallelism
        words = ["vllm", "serve", *run.model, "--load-format", "shardprep", "-tp", tp]
        words += ["-pp", stages] * (stages > 1) + ["--enable-expert-parallel"] * whole_experts
        words += ["--max-model-len", "auto"] * run.may_lack_room  # or it would not start
        if nodes == 1:
            return {"vllm": command(*words)}
        line = f'{command(*words)} --nnodes {nodes} --master-addr "$HEAD" --node-rank'
        return {"vllm": f"{line} 0", "vllm_workers": f'{line} "$NODE" --headless'}


class _SglangEngine(ServingEngine):
    name = "SGLang"
    kernels = SGLANG

    def has_stages(self, architecture: str, is_tied: bool) -> bool | None:
        """Its Llama, for one, takes the embedding as a tied head, and the last stage has none."""
        found = super().has_stages(architecture, is_tied)
        return found and (not is_tied or architecture.startswith("Qwen"))

    def _longer_stages(self, stages: int, spare: int) -> range:
        return range(stages - spare, stages)

    def commands(self, run: Invocation) -> dict[str, str]:
        tp, stages, whole_experts, nodes = run.parallelism
        words = ["--model-path", *run.model, "--tp-size", tp]
        words += ["--pp-size", stages] * (stages > 1) + ["--ep-size", tp] * whole_experts
        words += ["--is-embedding"] * run.pools
        line = command("python", "-m", "sglang.launch_server", *words)
        if nodes > 1:
            line += f' --nnodes {nodes} --dist-init-addr "$HEAD:{_SGLANG_PORT}" --node-rank "$NODE"'
        return {"sglang": line}


ENGINES: tuple[ServingEngine, ...] = (_VllmEngine(), _SglangEngine())
