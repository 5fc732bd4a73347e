"""`shardprep split`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from shardprep.base.dtypes import parse_dtype
from shardprep.base.errors import explaining_os_errors
from shardprep.base.file_names import MANIFEST
from shardprep.base.json_files import dump_object
from shardprep.base.messages import say
from shardprep.base.sizes import parse_size
from shardprep.checkpoints.licence import read_licence
from shardprep.checkpoints.side_files import read_side_files
from shardprep.checkpoints.with_config import parts_of
from shardprep.encodings.encoding import encoding_names
from shardprep.encodings.quantizing import check_quantize
from shardprep.encodings.settings import activations_note, read_settings
from shardprep.geometry.plan import check_tp, make_plan
from shardprep.layouts import choose_layout
from shardprep.prepare.adapter import open_adapters
from shardprep.prepare.adapter.lineage import admit
from shardprep.prepare.reading import open_model, read_source
from shardprep.shards.history import History, Step
from shardprep.shards.manifest import Manifest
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
) -> Path | str:
    """Cut a model for `tp` ranks and return the shard folder: a Path, or a bucket's URL.

    `model` is a Hub id, a checkpoint folder or a shard folder. Run again, an interrupted split
    resumes. The other arguments are the options of `shardprep split`.
    """
    options = dtype, max_part_size, quantize, adapter, tokenizer, layout, format, download
    prepare = partial(_prepare, model, tp, output, config, *options)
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
    cast_to = None if dtype is None else parse_dtype(dtype)
    destination = None if output is None else open_destination(output)

    location, adapters = open_model(model, revision, download, config), open_adapters(adapter)
    source = read_source(location, bool(adapters), keep=not (cast_to or quantize))
    history = source.history or History(location.origin, read_licence(location))
    if source.model.carried and not chosen.carries:
        history = history._replace(carried_lost=True)
    source = source.for_layout(chosen)
    cast_to = source.dtype_for(cast_to)
    destination = destination or open_destination(chosen.folder_name(history.origin.short_name, tp))
    merged = admit(adapters, history)
    prepared = source.model.changed(cast_to, quantize, adapters)
    contents = chosen.arrange(prepared.contents(), tp)
    plan = make_plan(contents.tensors, tp, part_size, chosen.module_of, contents.carried)

    trained = [adapter.location for adapter in adapters]
    words = _tokenizer_source(tokenizer, trained)
    side_files = read_side_files(location, words, prepared.has_source_codes)
    side_files |= {"config.json": dump_object(contents.config), **chosen.extra_files(plan)}
    for note in source.notes:
        say(note)
    if source.model.has_source_codes and not prepared.has_source_codes:
        names = " and ".join(encoding_names(source.model.encodings))
        say(f"The source's {names} weights are dequantized, as --dtype or --quantize asks.")
    is_for_its_engine = prepared.has_source_codes and chosen.engine != "DeepSpeed"
    unrounded = activations_note(read_settings(location, source.model.config))
    if unrounded and not is_for_its_engine:
        say(unrounded)
    if not has_tokenizer(side_files):
        say(f"Warning: {location.label} has no tokenizer. To include one, add --tokenizer MODEL.")

    history = history.then(Step(cast_to, quantize, merged))
    draft = Manifest(
        plan,
        chosen,
        contents.dtype,
        contents.quantize,
        contents.tied,
        contents.encodings,
        history,
        contents.config,
    )
    return _Split(
        plan,
        chosen,
        list(contents.tensors.values()),
        source.files + [file for adapter in adapters for file in adapter.files],
        side_files,
        settings=json.dumps([location.origin.commit, [adapter.config for adapter in adapters]]),
        closing_name=MANIFEST,
        closing=draft.completed,
        sources=[*parts_of(location), words or location, *trained],
        destination=destination,
        history=history,
    )


def _tokenizer_source(address: StrPath | None, adapters: list[Location]) -> Location | None:
    if address is not None:
        return open_location(address, ("tokenizer_config.json",))
    # Training may have changed the chat template.
    return next((one for one in reversed(adapters) if has_tokenizer(one.names())), None)
