"""The commands that serve a folder of the default layout, for `split`, `info`, `plan` and cards."""

import json
import textwrap
from collections.abc import Mapping
from typing import NamedTuple

from shardprep import families
from shardprep.base.shell import as_argument, command
from shardprep.checkpoints.checkpoint import read_config
from shardprep.families.configs.config import model_type_of
from shardprep.launch.engines import ENGINES, Invocation, Parallelism, ServingEngine
from shardprep.launch.served_model import ServedModel
from shardprep.layouts.deepspeed import DEFAULT, as_arguments
from shardprep.shards.manifest import Manifest
from shardprep.shards.old_formats import stored_form
from shardprep.shards.side_files import has_tokenizer
from shardprep.storage.location import Location

INTRODUCTION = "Or start one of these, with shardprep installed beside the engine."
_USUAL_NODE = 8  # GPUs


class Whereabouts(NamedTuple):
    address: str  # a folder, a Hub id or a bucket's URL
    revision: str | None = None
    copy: str = ""  # the folder to pull it to, if the engines can't open the address

    @classmethod
    def of(cls, folder: Location, revision: str | None = None) -> "Whereabouts":
        if folder.opens_elsewhere and not folder.whole:
            return cls(folder.label, revision)
        return cls(folder.label, revision, f"./{folder.origin.short_name}")

    @property
    def at_revision(self) -> list[str]:
        return [f"--revision={self.revision}"] if self.revision else []

    def pull(self, *options: str) -> str:
        return command("shardprep", "pull", self.address, self.copy, *options, *self.at_revision)


class Instructions(NamedTuple):
    commands: dict[str, str]  # for a shell. "pull" comes first, if it is needed
    advice: list[str]  # about them


def split_command(model: str, tp: int, options: Mapping[str, object]) -> str:
    given = (f"--{name}={value}" for name, value in options.items() if value)
    return command("shardprep", "split", "--model", model, "--tp", tp, *given)


def deepspeed_commands(where: Whereabouts, ranks: Parallelism, stored_tp: int) -> Instructions:
    tp, _, _, nodes = ranks
    launcher = f"deepspeed --num_gpus {tp}"
    if nodes > 1:
        launcher = f"torchrun --nnodes {nodes} --nproc-per-node {tp // nodes} "
        launcher += '--master-addr "$HEAD" --node-rank "$NODE"'
    arguments = as_arguments(where.address, where.revision) + f", tp={tp}" * (tp != stored_tp)
    advice = f"DeepSpeed's script.py calls `shardprep.load({arguments})`."
    return Instructions({"deepspeed": f"{launcher} script.py"}, [advice])


def engine_commands(
    model: ServedModel,
    where: Whereabouts,
    chosen: Mapping[ServingEngine, Parallelism],
    may_lack_room: bool = False,
) -> Instructions:
    commands, advice = {}, missing_classes(model)
    if not where.copy:
        words = [as_argument(where.address), *where.at_revision]
    elif where.revision:  # which a loader's "url" can't name
        commands["pull"], words = where.pull(), [where.copy]
    else:
        commands["pull"] = where.pull("--no-weights")
        extra = json.dumps({"url": where.address}, ensure_ascii=False)
        words = [where.copy, "--model-loader-extra-config", extra]
    for engine, parallelism in chosen.items():
        commands |= engine.commands(Invocation(words, parallelism, model.pools, may_lack_room))
    if model.needs_own_code and chosen:
        advice.append(
            "The engines also need this model's own Python files, which shards don't hold. If you "
            "trust them, copy them into the shards' folder and add --trust-remote-code."
        )
    return Instructions(commands if chosen else {}, advice)


def missing_classes(model: ServedModel) -> list[str]:
    if not model.architecture:
        return ["vLLM and SGLang choose a class by architectures, which this config.json lacks."]
    missing = [engine.release for engine in ENGINES if engine not in model.engines]
    verb = "have" if len(missing) > 1 else "has"
    return [f"{' and '.join(missing)} {verb} no class for this model."] if missing else []


def commands_for_tp(model: ServedModel, where: Whereabouts, tp: int) -> Instructions:
    """On as many GPUs as the shards have ranks, where the engines allow that."""
    chosen = {engine: model.on(tp, engine) for engine in model.engines}
    commands, advice = engine_commands(model, where, chosen)
    if chosen and (cause := model.objection(tp)):
        advice.append(f"The engines can't use tp={tp}, because {cause}.")
    if chosen and tp > _USUAL_NODE:
        advice.append("These are for one node. For several, see `shardprep plan --nodes N`.")
    return Instructions(commands, advice)


def commands_for_shards(folder: Location, manifest: Manifest, where: Whereabouts) -> Instructions:
    """The other layouts have only their own `usage`. The advice holds no text of the user's."""
    if manifest.layout.name != DEFAULT.name:
        return Instructions({}, [])
    config = manifest.config or (read_config(folder) if folder.has("config.json") else {})
    if model_type_of(config) not in families.SUPPORTED:
        return Instructions({}, ["Commands for vLLM and SGLang need a supported config.json."])
    blueprint, encodings = stored_form(manifest, families.describe(config))
    kept = {} if manifest.quantize else encodings
    model = ServedModel(config, blueprint, kept, manifest.files.__contains__)
    commands, advice = commands_for_tp(model, where, manifest.plan.tp)
    if commands and manifest.quantize:
        advice += as_floats(model, manifest.quantize)
    if commands and not has_tokenizer(manifest.files):
        advice.append(
            "With no tokenizer in the shards, vLLM needs --tokenizer and SGLang --tokenizer-path."
        )
    return Instructions(commands, advice)


def as_floats(model: ServedModel, quantize: str) -> list[str]:
    """Where an engine holds most of it so. It names any smaller part as it starts."""
    advice = []
    for engine in model.engines:
        what = f"these {quantize} shards"
        if not engine.kernels.class_objection(model.architecture):
            what = f"the experts of {what}"
            if not model.experts or (quantize in engine.kernels.experts and model.experts_pack):
                continue
        advice.append(f"{engine.name} holds {what} as floats, in about twice the GPU memory.")
    return advice


def instruction_lines(commands: Mapping[str, str], advice: list[str]) -> list[str]:
    """For a terminal, after the lines for DeepSpeed."""
    block = textwrap.indent("\n".join(commands.values()), "    ")
    return ["", INTRODUCTION, "", block] * bool(commands) + ["", *advice] * bool(advice)
