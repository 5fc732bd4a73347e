"""`shardprep merge`."""

from pathlib import Path

from shardprep.base.dtypes import NAMES
from shardprep.base.errors import explaining_os_errors
from shardprep.base.json_files import dump_object
from shardprep.base.messages import say
from shardprep.base.sizes import parse_size
from shardprep.checkpoints.side_files import read_side_files
from shardprep.geometry.plan import make_plan
from shardprep.layouts.layout import MERGED, part_name
from shardprep.prepare.model import output_config, prepare
from shardprep.shards.manifest import MANIFEST, read_manifest
from shardprep.storage.location import StrPath, local_path, open_repository
from shardprep.write.job import Job

_INDEX = "model.safetensors.index.json"


@explaining_os_errors()
def merge(
    shards: StrPath,
    output: StrPath,
    *,
    max_part_size: int | str = "5GB",
    force: bool = False,
    revision: str | None = None,
) -> Path:
    """Put shards back together as a checkpoint that `from_pretrained` loads, and return it."""
    part_size, folder = parse_size(max_part_size, "--max-part-size"), local_path(output)
    source = open_repository(shards, (MANIFEST,), revision)
    if not source.has(MANIFEST):
        read_manifest(source)  # says why there is none
    model = prepare(source, keep_int8=False)
    if model.previous and model.previous.quantize:
        say(
            f"These shards are int8. The merged weights are dequantized to {NAMES[model.dtype]}, "
            "so they are close to the original model's but not equal."
        )
    plan = make_plan(model.items, 1, MERGED, part_size)
    side_files = read_side_files(source) | {"config.json": dump_object(output_config(model))}
    index = {
        "metadata": {"total_size": sum(entry.nbytes for entry in plan.entries)},
        "weight_map": {
            plan.entries[entry].name: part_name(plan, 0, part)
            for part, entries in enumerate(plan.parts)
            for entry in entries
        },
    }
    job = Job(plan, model.tensors, model.files, side_files, settings=MERGED.name)
    sources = [source.folder] if source.folder else []
    with job.writing(folder, sources, force, "Merging", [_INDEX]) as written:
        assert written  # only a shard folder is ever found already finished
        written.output.finish(_INDEX, dump_object(index))
    return folder
