"""`shardprep split`."""

import json
from collections.abc import Sequence
from pathlib import Path

from shardprep.base.checksums import file_checksum
from shardprep.base.dtypes import parse_dtype
from shardprep.base.errors import ShardprepError, explaining_os_errors
from shardprep.base.json_files import dump_object
from shardprep.base.messages import say
from shardprep.base.sizes import parse_size
from shardprep.checkpoints.licence import read_licence
from shardprep.checkpoints.side_files import read_side_files
from shardprep.encodings import check_quantize
from shardprep.geometry.plan import check_tp, make_plan
from shardprep.layouts import choose_layout
from shardprep.prepare.adapter import open_adapters
from shardprep.prepare.reading import open_model, read_source
from shardprep.shards.checks import record_of
from shardprep.shards.manifest import MANIFEST, FileRecord, Manifest, Step
from shardprep.shards.side_files import has_tokenizer
from shardprep.storage.local.durable import sync
from shardprep.storage.location import StrPath, local_path, open_repository
from shardprep.write.job import Job


@explaining_os_errors()
def split(
    model: StrPath,
    tp: int,
    output: StrPath | None = None,
    *,
    dtype: str | None = None,
    revision: str | None = None,
    max_part_size: int | str = "5GB",
    quantize: str | None = None,
    adapter: StrPath | Sequence[StrPath] | None = None,
    tokenizer: StrPath | None = None,
    layout: str = "default",
    format: str = "safetensors",
    download: bool = False,
    push: str | None = None,
    force: bool = False,
) -> Path:
    """Cut a model for `tp` ranks and return the shard folder.

    `model` is a Hub id, a checkpoint folder or a shard folder. Run again, an interrupted split
    resumes. The other arguments are the options of `shardprep split`.
    """
    check_tp(tp)
    check_quantize(quantize)
    final_layout, part_size = (
        choose_layout(layout, format),
        parse_size(max_part_size, "--max-part-size"),
    )
    cast_to = None if dtype is None else parse_dtype(dtype)
    chosen = None if output is None else local_path(output)

    source, loras = open_model(model, revision, download), open_adapters(adapter)
    found = read_source(source, bool(loras))
    if cast_to is None and (reason := found.needs_dtype()):
        raise ShardprepError(f"{reason}; to go ahead, add --dtype bfloat16.")
    check_tp(tp, found.model.blueprint.largest_tp)
    prepared = found.model.changed(cast_to, quantize, loras)
    contents = final_layout.arrange(prepared.contents(), tp)
    plan = make_plan(contents.tensors, tp, part_size)

    words = None if tokenizer is None else open_repository(tokenizer, ("tokenizer_config.json",))
    trained = [lora.repository for lora in loras]  # training may have changed the chat template
    words = words or next((r for r in reversed(trained) if has_tokenizer(r.names())), None)
    side_files = read_side_files(source, words)
    side_files["config.json"] = dump_object(contents.config)
    side_files |= final_layout.extra_files(plan)
    for note in found.notes + prepared.precision_notes():
        say(note)
    if not has_tokenizer(side_files):
        say(f"Warning: {source.label} has no tokenizer. To include one, add --tokenizer MODEL.")
    previous = found.manifest
    origin = previous.origin if previous else source.origin
    licence = previous.licence if previous else read_licence(source)
    if push is not None:
        from shardprep.publish.upload import Upload

        Upload(push).check(origin, licence)

    folder = chosen or Path(f"{origin.short_name}-tp{tp}")
    settings = json.dumps([source.origin.commit, final_layout.name, [a.config for a in loras]])
    sources = [r.folder for r in (source, words, *trained) if r and r.folder]
    step = Step(cast_to, quantize, tuple(repository.origin for repository in trained))
    files_read = found.files + [lora.file for lora in loras]
    job = Job(plan, final_layout, list(contents.tensors.values()), files_read, side_files, settings)
    drafts = [
        final_layout.written_name(plan, r, p) for p in range(len(plan.parts)) for r in range(tp)
    ]
    pt_files = [name for name in final_layout.file_names(plan) if name not in drafts]
    with job.writing(folder, sources, force, "Splitting", drafts if pt_files else []) as written:
        if written is None:
            say(f"{folder} already holds these shards.")
        else:
            files = {n: FileRecord(len(d), file_checksum(d)) for n, d in sorted(side_files.items())}
            if pt_files:
                for old, new in zip(drafts, pt_files, strict=True):
                    final_layout.repack(folder / old, folder / new)
                    sync(folder / new)
                    files[new] = record_of(folder / new)
                written.output.remove(written.parts)
            manifest = Manifest(
                plan=plan,
                layout=final_layout,
                checksums=written.checksums,
                files=files if pt_files else files | written.parts,
                origin=origin,
                licence=licence,
                steps=tuple(filter(any, (*(previous.steps if previous else ()), step))),
                dtype=prepared.dtype,
                quantize=prepared.quantize,
                tied=contents.tied,
                recipe=written.output.claim.recipe,
            )
            written.output.finish(MANIFEST, manifest.to_bytes())
            written.output.witness(manifest)
    if push is not None:
        from shardprep.commands.push import push as push_folder

        say(f"Pushed to {push_folder(folder, push)}")
    return folder
