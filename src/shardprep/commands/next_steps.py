"""What `plan` tells the user to run: the split, and then each engine."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from shardprep.base.file_names import MANIFEST
from shardprep.launch.commands import (
    Instructions,
    Whereabouts,
    as_floats,
    commands_for_tp,
    deepspeed_commands,
    engine_commands,
    split_command,
)
from shardprep.launch.engines import Parallelism
from shardprep.launch.nodes import Deployment, NodePlanner, parallelism_of
from shardprep.launch.served_model import ServedModel
from shardprep.layouts.deepspeed import DEFAULT
from shardprep.layouts.layout import ShardLayout
from shardprep.shards.parsing import read_manifest
from shardprep.storage.addresses import StrPath
from shardprep.storage.location import Location


class NextSteps(NamedTuple):
    source: Location
    address: StrPath  # of the source, as it was given
    options: Mapping[str, StrPath | None]  # of the split
    layout: ShardLayout
    model: ServedModel
    quantize: str | None  # of the shards

    def for_tp(self, tp: int) -> Instructions:
        """With no hardware to go by, the engines get as many GPUs as DeepSpeed."""
        split, where = self._split(tp)
        if self.layout is not DEFAULT:  # the split prints how to load it
            return Instructions(split, [])
        deepspeed = deepspeed_commands(where, Parallelism(tp), tp)
        return self._joined(split, deepspeed, commands_for_tp(self.model, where, tp))

    def for_hardware(
        self, tp: int, ranks: Parallelism | None, planner: NodePlanner, found: list[Deployment]
    ) -> Instructions:
        """`tp` is the one to split for, and `ranks` are DeepSpeed's. Each engine gets its best."""
        split, where = self._split(tp)
        deepspeed = deepspeed_commands(where, ranks, tp) if ranks else Instructions({}, [])
        best = {e: one for e in self.model.engines if (one := planner.best(found, e))}
        # The estimate is rough, so with a wide margin.
        is_tight = any(one["context_tokens"] < 2 * planner.context for one in best.values())
        chosen = {engine: parallelism_of(one) for engine, one in best.items()}
        engines, overall = engine_commands(self.model, where, chosen, is_tight), planner.best(found)
        for engine in self.model.engines:
            if not overall:
                engines.advice.append(f"{engine.name} has no room for it. See --nodes.")
            elif chosen.get(engine) != parallelism_of(overall):
                outcome = f"needs tp={best[engine]['tp']}" if engine in best else "has no room"
                lacks_stages = overall["stages"] > 1 and not self.model.engines[engine]
                cause = "can't run it in stages" if lacks_stages else "holds more of it as floats"
                engines.advice.append(f"{engine.release} {cause}, and so {outcome}.")
        return self._joined(split, deepspeed, engines)

    def _split(self, tp: int) -> tuple[dict[str, str], Whereabouts]:
        """Its command, unless the source is those shards already, and where they are."""
        manifest = read_manifest(self.source) if self.source.has(MANIFEST) else None
        origin, options = manifest.history.origin if manifest else self.source.origin, self.options
        folder = self.layout.folder_name(origin.short_name, tp)
        if manifest and (manifest.layout.name, manifest.plan.tp) == (self.layout.name, tp):
            changes = [str(options[name]) for name in ("dtype", "quantize") if options[name]]
            if not changes:
                revision = options["revision"]
                return {}, Whereabouts.of(self.source, str(revision) if revision else None)
            folder = "-".join([folder, *changes])  # the usual name is likely the source's
            options = {**options, "output": folder}
        return {"split": split_command(os.fspath(self.address), tp, options)}, Whereabouts(folder)

    def _joined(
        self, split: dict[str, str], deepspeed: Instructions, engines: Instructions
    ) -> Instructions:
        pull = {step: line for step, line in engines.commands.items() if step == "pull"}
        floats = as_floats(self.model, self.quantize) if self.quantize and engines.commands else []
        commands = split | pull | deepspeed.commands | engines.commands
        return Instructions(commands, deepspeed.advice + engines.advice + floats)
