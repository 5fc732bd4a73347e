"""`shardprep info`."""

import textwrap
from typing import TypedDict

from shardprep.base.dtypes import NAMES
from shardprep.base.errors import ShardprepError, explaining_os_errors, printable
from shardprep.base.file_names import MANIFEST
from shardprep.base.sizes import format_size
from shardprep.checkpoints.checkpoint import read_config
from shardprep.encodings.settings import activations_note, read_settings
from shardprep.launch.commands import Whereabouts, commands_for_shards, instruction_lines
from shardprep.layouts.layout import Usage
from shardprep.shards.manifest import Manifest
from shardprep.shards.parsing import read_manifest
from shardprep.storage.addresses import StrPath
from shardprep.storage.location import Location, Origin
from shardprep.storage.opening import open_location


class ModelInfo(TypedDict):
    name: str
    commit: str | None  # for a model on the Hub


class Info(TypedDict):
    shards: str
    source: ModelInfo
    adapters: list[ModelInfo]  # merged in this order
    licence: dict[str, str]
    tp: int
    layout: str
    dtype: str
    quantize: str | None
    encodings: list[str]
    rank_bytes: list[int]  # each rank's weights
    disk_bytes: int  # every file but the manifest
    compressed: bool
    weight_bytes: int  # all ranks' tensors, before any compression
    parts: int  # files for each rank
    format: int
    launch: str  # what to do with the script
    script: str
    commands: dict[str, str]  # for vLLM and SGLang, by engine, after any "pull"
    advice: list[str]  # about those commands
    notes: list[str]


@explaining_os_errors()
def info(shards: StrPath, *, revision: str | None = None) -> Info:
    """Describe a shard folder without opening its weights. Returns what `--json` prints."""
    folder = open_location(shards, (MANIFEST,), revision)
    manifest = read_manifest(folder)
    plan, history, usage = manifest.plan, manifest.history, usage_of(manifest, folder, revision)
    commands, advice = commands_for_shards(folder, manifest, Whereabouts.of(folder, revision))
    return Info(
        shards=folder.label,
        source=_model(history.origin),
        adapters=list(map(_model, history.adapters)),
        licence=history.licence,
        tp=plan.tp,
        layout=manifest.layout.name,
        dtype=NAMES[manifest.dtype],
        quantize=manifest.quantize,
        encodings=manifest.encoding_names,
        rank_bytes=plan.without_carried.rank_bytes(),
        disk_bytes=manifest.disk_bytes,
        compressed=manifest.compressed,
        weight_bytes=sum(plan.rank_bytes()),
        parts=len(plan.parts),
        format=manifest.format,
        launch=usage.launch,
        script=usage.script,
        commands=commands,
        advice=advice,
        notes=_notes(manifest, folder),
    )


def _notes(manifest: Manifest, folder: Location) -> list[str]:
    is_ours = manifest.layout.engine == "DeepSpeed"  # the others round as the config says
    if not (is_ours and manifest.encodings and folder.has("config.json")):
        return []
    note = activations_note(read_settings(folder, read_config(folder)))
    return [note] if note else []


def usage_of(manifest: Manifest, folder: Location, revision: str | None = None) -> Usage:
    layout, tp, dtype = manifest.layout, manifest.plan.tp, manifest.dtype
    if (where := Whereabouts.of(folder, revision)).copy:
        try:
            layout.check_loadable(folder.label)
        except ShardprepError:  # its own loader wants a disk
            usage = layout.usage(tp, dtype, where.copy)
            copying = f"Copy {folder.label} to {where.copy}. `{where.pull()}` does that."
            return usage._replace(launch=f"{copying} {usage.launch}")
    return layout.usage(tp, dtype, folder.label, bool(folder.pinned), revision)


def info_text(report: Info) -> str:
    sizes = list(map(format_size, report["rank_bytes"]))
    unpacked = f" ({format_size(report['weight_bytes'])} decompressed)" * report["compressed"]
    files = f"{format_size(report['disk_bytes'])} in all{unpacked}"
    facts = {
        "Shards": report["shards"],
        "Source": _named(report["source"]),
        "Adapters": ", then ".join(map(_named, report["adapters"])),
        "Licence": ", ".join(report["licence"].values()),
        "tp": str(report["tp"]),
        "Layout": report["layout"],
        "dtype": report["dtype"],
        "Encodings": ", ".join(report["encodings"]),
        "Ranks": f"{sizes[0]} each" if len(set(sizes)) == 1 else ", ".join(sizes),
        "Files": f"{files}, {report['parts']} for each rank",
        "Format": str(report["format"]),
    }
    lines = [f"{label:11}{' '.join(text.splitlines())}" for label, text in facts.items() if text]
    lines += [f"\n{note}" for note in report["notes"]]
    script = textwrap.indent(report["script"].rstrip(), "    ")
    engines = instruction_lines(report["commands"], report["advice"])
    return printable("\n".join([*lines, "", report["launch"], "", script, *engines]))


def _model(origin: Origin) -> ModelInfo:
    return ModelInfo(name=origin.name, commit=origin.commit)


def _named(model: ModelInfo) -> str:
    return model["name"] + (f" at commit {model['commit']}" if model["commit"] else "")
