"""`shardprep split`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from shardprep.base.dtypes import parse_dtype
from shardprep.base.errors import UsageError, explaining_os_errors
from shardprep.base.file_names import MANIFEST
from shardprep.base.messages import say
from shardprep.base.sizes import parse_size
from shardprep.checkpoints.with_config import parts_of
from shardprep.encodings.quantizing import check_quantize
from shardprep.encodings.settings import activations_note, read_settings
from shardprep.geometry.plan import check_tp
from shardprep.layouts import choose_layout
from shardprep.layouts.deepspeed import DEFAULT
from shardprep.prepare.adapter import open_adapters
from shardprep.prepare.conversion import convert
from shardprep.prepare.reading import open_model, read_source
from shardprep.shards.history import History
from shardprep.shards.side_files import has_tokenizer
from shardprep.storage.addresses import StrPath
from shardprep.storage.destination import Destination
from shardprep.storage.location import Location
from shardprep.storage.opening import open_destination, open_location
from shardprep.write.folder import Cluster, write_folder
from shardprep.write.job import Job


@dataclass(frozen=True)
class _Split(Job):
    sources: list[Location]  # the model first
    destination: Destination
    history: History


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
    config: StrPath | None = None,
    ray: str | None = None,
    compress: bool = False,
) -> Path | str:
    """Cut a model for `tp` ranks and return the shard folder: a Path, or a bucket's URL.

    `model` is a Hub id, a checkpoint folder or a shard folder. Run again, an interrupted split
    resumes. The other arguments are the options of `shardprep split`.
    """
    options = dtype, max_part_size, quantize, adapter, tokenizer, layout, format, download
    prepare = partial(_prepare, model, tp, output, config, bool(compress), *options)
    job = prepare(revision)
    if push is not None:
        from shardprep.publish.upload import Upload

        Upload(push).check(job.history.origin, job.history.licence)
    cluster = None if ray is None else Cluster(ray, partial(prepare, job.sources[0].pinned))
    if not write_folder(job, job.destination, job.sources, force, "Splitting", cluster):
        say(f"{job.destination.label} already holds these shards.")
    if push is not None:
        from shardprep.commands.push import push as push_folder

        say(f"Pushed to {push_folder(job.destination.address, push)}")
    return job.destination.address


def _prepare(
    model: StrPath,
    tp: int,
    output: StrPath | None,
    config: StrPath | None,
    compress: bool,
    dtype: str | None,
    max_part_size: int | str,
    quantize: str | None,
    adapter: StrPath | Sequence[StrPath] | None,
    tokenizer: StrPath | None,
    layout: str,
    format: str,
    download: bool,
    revision: str | None,
) -> _Split:
    """Writes nothing. Each of Ray's workers calls it too, with the commit as the revision."""
    check_tp(tp)
    check_quantize(quantize)
    chosen, part_size = choose_layout(layout, format), parse_size(max_part_size, "--max-part-size")
    if compress:
        if chosen is not DEFAULT:
            raise UsageError(
                f"{chosen.engine} reads the files of --layout {layout} by itself, and can't "
                "decompress them. Leave out --compress, or leave out --layout: the default one "
                "loads in DeepSpeed, vLLM and SGLang with shardprep installed."
            )
        part_size //= tp  # a part's files are written, resumed and spooled together
    cast_to = None if dtype is None else parse_dtype(dtype)
    destination = None if output is None else open_destination(output)

    location, adapters = open_model(model, revision, download, config), open_adapters(adapter)
    source = read_source(location, bool(adapters), keep=not (cast_to or quantize))
    words = None if tokenizer is None else open_location(tokenizer, ("tokenizer_config.json",))
    made = convert(location, source, chosen, tp, part_size, cast_to, quantize, adapters, words)
    history, trained = made.manifest.history, [adapter.location for adapter in adapters]
    destination = destination or open_destination(chosen.folder_name(history.origin.short_name, tp))
    for note in made.notes:
        say(note)
    unrounded = activations_note(read_settings(location, source.model.config))
    if unrounded and made.keeps_codes and chosen.engine == "DeepSpeed":
        say(unrounded)
    if not has_tokenizer(made.side_files):
        say(f"Warning: {location.label} has no tokenizer. To include one, add --tokenizer MODEL.")
    return _Split(
        made.manifest.plan,
        chosen,
        made.tensors,
        made.files,
        made.side_files,
        settings=json.dumps([location.origin.commit, [adapter.config for adapter in adapters]]),
        closing_name=MANIFEST,
        closing=replace(made.manifest, compressed=compress).completed,
        compressed=compress,
        sources=[*parts_of(location), words or location, *trained],
        destination=destination,
        history=history,
    )
