"""Collects the small files for an output folder. From shards, only what passes its checksum."""

from collections.abc import Callable

from shardprep.base import limits
from shardprep.base.checksums import file_checksum
from shardprep.base.errors import ShardprepError, some_of
from shardprep.base.json_files import as_plain_utf8, parse_object
from shardprep.base.messages import say
from shardprep.layouts.deepspeed import DEEPSPEED_JSON
from shardprep.shards.manifest import MANIFEST, read_manifest
from shardprep.shards.side_files import (
    EDITABLE,
    is_tokenizer_file,
    require_tokenizer,
    side_file_names,
)
from shardprep.storage.location import Repository


def read_side_files(model: Repository, tokenizer: Repository | None = None) -> dict[str, bytes]:
    """With `tokenizer`, all tokenizer files come from there, so that two are never mixed."""
    if tokenizer is None:
        return _read(model, lambda name: True)
    require_tokenizer(tokenizer)
    files = _read(model, lambda name: not is_tokenizer_file(name))
    return dict(sorted((files | _read(tokenizer, is_tokenizer_file)).items()))


def _read(source: Repository, wanted: Callable[[str], bool]) -> dict[str, bytes]:
    if source.has(MANIFEST):
        files = _proved(source, wanted)
    else:
        names = filter(wanted, side_file_names(source))
        files = {name: source.read(name, limits.SIDE_FILE_BYTES) for name in names}
    return {n: as_plain_utf8(data) if n.endswith(".json") else data for n, data in files.items()}


def _proved(shards: Repository, wanted: Callable[[str], bool]) -> dict[str, bytes]:
    manifest, files = read_manifest(shards), {}
    listed = {*manifest.side_files, *filter(shards.has, EDITABLE)} - {DEEPSPEED_JSON}
    for name in sorted(filter(wanted, listed)):
        where, cure = f"{shards.label}/{name}", "Copy or download it again"
        if is_tokenizer_file(name):
            cure += ", or take the tokenizer from elsewhere with `shardprep split --tokenizer`"
        if not shards.has(name):
            raise ShardprepError(f"{where} is missing. {cure}.")
        data = files[name] = shards.read(name, limits.SIDE_FILE_BYTES)
        if manifest.files.get(name) != (len(data), file_checksum(data)):
            if name not in EDITABLE:
                raise ShardprepError(f"{where} was changed, and fails its checksum. {cure}.")
            parse_object(data, where)
            say(f"Note: {where} was changed after the split. The change is carried over.")
    if added := [n for n in filter(wanted, side_file_names(shards)) if n not in listed]:
        say(
            f"Note: {some_of(added)} in {shards.label} did not come from its split, and will be "
            "left out. To add a tokenizer, use `shardprep split --tokenizer`."
        )
    return files
