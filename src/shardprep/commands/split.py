"""`shardprep split`."""

import json
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from shardprep.base.checksums import file_checksum
from shardprep.base.dtypes import parse_dtype
from shardprep.base.errors import UsageError, explaining_os_errors, missing_extra
from shardprep.base.json_files import dump_object
from shardprep.base.messages import say
from shardprep.base.sizes import parse_size
from shardprep.checkpoints.licence import read_licence
from shardprep.checkpoints.side_files import read_side_files
from shardprep.geometry.plan import Layout, check_tp, make_plan
from shardprep.layouts.kernel_tensors import to_kernel_layout
from shardprep.layouts.layout import (
    DEEPSPEED_JSON,
    DEFAULT,
    KERNEL,
    KERNEL_PT,
    deepspeed_json,
    part_names,
)
from shardprep.prepare.model import (
    check_quantize,
    open_adapters,
    open_model,
    output_config,
    prepare,
)
from shardprep.shards.manifest import MANIFEST, FileRecord, Manifest, Step
from shardprep.shards.side_files import has_tokenizer
from shardprep.storage.location import StrPath, local_path, open_repository
from shardprep.write.job import Job
from shardprep.write.torch_parts import save_as_pt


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
    final_layout, part_size = _layout(layout, format), parse_size(max_part_size, "--max-part-size")
    cast_to = None if dtype is None else parse_dtype(dtype)
    chosen = None if output is None else local_path(output)

    source, loras = open_model(model, revision, download), open_adapters(adapter)
    prepared = prepare(source, cast_to, quantize, loras)
    check_tp(tp, prepared.blueprint)
    if final_layout is not DEFAULT:
        prepared = to_kernel_layout(prepared, tp)
    plan = make_plan(prepared.items, tp, DEFAULT if final_layout is DEFAULT else KERNEL, part_size)
    final_plan = replace(plan, layout=final_layout)

    words = None if tokenizer is None else open_repository(tokenizer, ("tokenizer_config.json",))
    trained = [lora.repository for lora in loras]  # training may have changed the chat template
    words = words or next((r for r in reversed(trained) if has_tokenizer(r.names())), None)
    side_files = read_side_files(source, words)
    side_files["config.json"] = dump_object(output_config(prepared))
    side_files[DEEPSPEED_JSON] = dump_object(deepspeed_json(final_plan))
    for note in prepared.notes:
        say(note)
    if not has_tokenizer(side_files):
        say(f"Warning: {source.label} has no tokenizer. To include one, add --tokenizer MODEL.")
    previous = prepared.previous
    origin = previous.origin if previous else source.origin
    licence = previous.licence if previous else read_licence(source)
    if push is not None:
        from shardprep.publish.upload import Upload

        Upload(push).check(origin, licence)

    folder = chosen or Path(f"{origin.short_name}-tp{tp}")
    settings = json.dumps([source.origin.commit, final_layout.name, [a.config for a in loras]])
    sources = [r.folder for r in (source, words, *trained) if r and r.folder]
    step = Step(cast_to, quantize, tuple(repository.origin for repository in trained))
    job = Job(plan, prepared.tensors, prepared.files, side_files, settings)
    pt_files = part_names(final_plan) if final_layout is KERNEL_PT else []
    with job.writing(folder, sources, force, "Splitting", pt_files) as written:
        if written is None:
            say(f"{folder} already holds these shards.")
        else:
            files = {n: FileRecord(len(d), file_checksum(d)) for n, d in sorted(side_files.items())}
            if pt_files:
                for old, new in zip(part_names(plan), pt_files, strict=True):
                    files[new] = save_as_pt(folder / old, folder / new)
                written.output.remove(written.parts)
            manifest = Manifest(
                plan=final_plan,
                checksums=written.checksums,
                files=files if pt_files else files | written.parts,
                origin=origin,
                licence=licence,
                steps=tuple(filter(any, (*(previous.steps if previous else ()), step))),
                dtype=prepared.dtype,
                quantize=prepared.quantize,
                tied=prepared.tied,
                recipe=written.output.claim.recipe,
            )
            written.output.finish(MANIFEST, manifest.to_bytes())
            written.output.witness(manifest)
    if push is not None:
        from shardprep.commands.push import push as push_folder

        say(f"Pushed to {push_folder(folder, push)}")
    return folder


def _layout(layout: str, format: str) -> Layout:
    choices = {
        ("default", "safetensors"): DEFAULT,
        ("kernel", "safetensors"): KERNEL,
        ("kernel", "pt"): KERNEL_PT,
    }
    if (layout, format) not in choices:
        raise UsageError(
            f"--layout {layout} with --format {format} is not supported. The default layout is "
            "always safetensors; --layout kernel also takes --format pt."
        )
    for module in ("torch", "safetensors") if format == "pt" else ():
        if find_spec(module) is None:
            raise missing_extra(module)
    return choices[layout, format]
