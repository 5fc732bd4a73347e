"""Opens shards or an ordinary checkpoint, and gives the lazy tensors that a load should hold."""

import json
import os
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

from shardprep import families
from shardprep.base import limits
from shardprep.base.checksums import file_checksum
from shardprep.base.errors import ShardprepError, UsageError
from shardprep.base.file_names import MANIFEST
from shardprep.base.json_files import dump_object, parse_object
from shardprep.checkpoints.checkpoint import Checkpoint, read_config
from shardprep.checkpoints.shard_folder import gathered_tensors, parts_of_shards
from shardprep.checkpoints.side_files import read_side_files
from shardprep.checkpoints.with_config import with_config
from shardprep.encodings.encoding import encoding_names
from shardprep.encodings.quantizing import check_quantize
from shardprep.geometry.plan import check_tp, make_plan
from shardprep.layouts.deepspeed import DEEPSPEED_JSON, DEFAULT
from shardprep.prepare.adapter import Adapter, open_adapters
from shardprep.prepare.conversion import convert, tokenizer_among
from shardprep.prepare.reading import Source, read_shards, read_source
from shardprep.shards.checks import MissingFile, check_side_files, mending, record_of, refuse_added
from shardprep.shards.edits import check_edits
from shardprep.shards.manifest import Manifest
from shardprep.shards.parsing import read_manifest
from shardprep.shards.parts import Part
from shardprep.shards.side_files import EDITABLE
from shardprep.storage.addresses import StrPath
from shardprep.storage.files import File, damaged
from shardprep.storage.local.folder import Folder
from shardprep.storage.location import Location
from shardprep.storage.opening import open_location
from shardprep.tensors.tensor import Tensor

Adapters = StrPath | Sequence[StrPath] | None


@dataclass(frozen=True)
class LoadOptions:
    path: StrPath
    tp: int | None = None
    dtype: str | None = None  # as a code
    quantize: str | None = None
    adapter: Adapters = None
    base: StrPath | None = None  # split's --config
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: StrPath | None = None
    verify: bool = True

    def __post_init__(self) -> None:
        check_tp(1 if self.tp is None else self.tp)
        check_quantize(self.quantize)

    @property
    def adapters(self) -> Sequence[StrPath]:
        given = self.adapter
        return [given] if isinstance(given, str | os.PathLike) else given or []

    def open(self, pinned: str | None = None) -> Location:
        """`pinned` is the commit that another process has found the revision to be."""
        opened = partial(open_location, token=self.token, cache=self.cache_dir)
        location = opened(self.path, ("config.json", MANIFEST), self.revision, pinned=pinned)
        if isinstance(location, Folder):
            location = location.for_loading([])
        base = with_config(opened(self.base, ("config.json",)), None) if self.base else None
        return with_config(location, base)

    def split_command(self, tp: int, *more: str) -> str:
        """The one whose shards would hold the same values."""
        words = ["shardprep", "split", "--model", os.fspath(self.path), "--tp", str(tp), *more]
        flags: list[tuple[str, object]] = [("--adapter", one) for one in self.adapters]
        flags += [("--quantize", self.quantize), ("--revision", self.revision)]
        return shlex.join([*words, *chain(*((flag, str(value)) for flag, value in flags if value))])


@dataclass(frozen=True)
class SideFiles:
    """transformers reads them only from a folder: the shards' own, or else a temporary one."""

    label: str
    path: Path | None
    contents: dict[str, bytes] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """By which transformers could find them again."""
        return str(self.path or self.label)

    def config(self) -> dict[str, Any]:
        if self.path:
            return read_config(Folder(self.path, label=self.label))
        return parse_object(self.contents["config.json"], self.label)

    @contextmanager
    def opened(self) -> Iterator[Folder]:
        if self.path:
            yield Folder(self.path, label=self.label)
            return
        with tempfile.TemporaryDirectory() as scratch:
            for name, data in self.contents.items():
                Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, name).write_bytes(data)
            yield Folder(Path(scratch), label=self.label)


@dataclass(frozen=True)
class CutModel:
    """As shards for one tp would hold it, less the prediction layers."""

    manifest: Manifest
    tensors: Sequence[Tensor]  # by entry
    side_files: SideFiles
    files: Sequence[File] = ()  # beside the parts, all that the tensors are read from
    notes: Sequence[str] = ()


class StoredModel:
    """Shards, whose side files are checked at once, or anything else that `split` takes."""

    def __init__(self, location: Location, options: LoadOptions) -> None:
        self.location, self.options = location, options
        self.manifest: Manifest | None = None
        self.folder: Folder | None = None  # has the shards' side files
        self.parts: list[list[Part]] = []  # by part, and then by rank
        self.edited: list[str] = []  # side files, which only an unchecked load accepts so
        if location.has(MANIFEST):
            manifest = self.manifest = mending(location, MANIFEST, partial(read_manifest, location))
            manifest.layout.check_loadable(os.fspath(options.path))
            self.folder = self._checked_folder(manifest)
            self.parts = parts_of_shards(location, manifest)

    @cached_property
    def adapters(self) -> list[Adapter]:
        options = self.options
        local = [Path(one).absolute() if os.path.exists(one) else one for one in options.adapters]
        return open_adapters(local, token=options.token, cache=options.cache_dir)

    @cached_property
    def source(self) -> Source:
        """As it is stored. No weight is read."""
        options = self.options
        keep = not (options.quantize or (self.adapters and options.dtype))
        if self.manifest is None:
            return read_source(self.location, bool(self.adapters), keep)
        stored = Checkpoint(gathered_tensors(self.manifest, self.parts), [])
        return read_shards(self.location, keep, opened=(self.manifest, stored))

    @property
    def changes_values(self) -> bool:
        quantize = self.options.quantize
        is_new = quantize and (self.manifest is None or quantize != self.manifest.quantize)
        return bool(is_new or self.adapters)

    def is_stored_for(self, tp: int) -> bool:
        return bool(self.manifest and self.manifest.plan.tp == tp and not self.changes_values)

    def whole_files(self, rank: int, tp: int) -> list[Path]:
        """A local folder's parts that hold this rank's share and nothing else, in their order."""
        if not (self.manifest and isinstance(self.location, Folder)):
            return []
        count, rest = divmod(self.manifest.plan.tp, tp)
        parts = [] if rest else self.parts[: len(self.manifest.plan.without_carried.parts)]
        own = chain(*(by_rank[rank * count :][:count] for by_rank in parts))
        return [self.location.local_path(part.name) for part in own]

    def identity(self) -> str:
        """Equal for copies of it, and very likely different for any other model."""
        if self.manifest and self.folder:
            settings = [
                record_of(self.folder.path / name) for name in filter(self.folder.has, EDITABLE)
            ]
            facts: object = self.manifest.plan.tp, self.manifest.checksums, settings
        else:
            samples = self.location.origin.commit or [f.identity() for f in self.source.files]
            facts = read_config(self.location), samples
        return file_checksum(ascii([facts, [one.checksum for one in self.adapters]]).encode())

    def largest_tp(self) -> int:
        return families.describe(read_config(self.location)).largest_tp

    def side_files(self) -> SideFiles:
        """Those that the tokenizer and the processor need."""
        words, label = tokenizer_among(self.adapters), self.location.label
        if self.folder and not words:
            return SideFiles(label, self.folder.path)
        config = {"config.json": dump_object(read_config(self.location))}
        return SideFiles(label, None, read_side_files(self.location, words) | config)

    def no_tokenizer(self) -> ShardprepError:
        cure = "Split again with --tokenizer MODEL --force"
        if self.manifest is None:
            cure = "Save one beside its weights, or split it with --tokenizer MODEL"
        return ShardprepError(f"{self.location.label} has no tokenizer. {cure}.")

    def refuse_added(self, is_read: Callable[[str], bool]) -> None:
        if self.manifest and self.folder and self.options.verify and not self.changes_values:
            refuse_added(self.folder, self.manifest, is_read)

    def cut(self, tp: int) -> CutModel:
        if self.manifest is None or self.changes_values:
            return self._converted(tp)
        manifest = self.manifest.without_carried
        if tp == manifest.plan.tp:
            tensors = list(gathered_tensors(manifest, self.parts).values())
            return CutModel(manifest, tensors, self.side_files())
        model = replace(self.source.model, carried=None, tied=manifest.tied)
        contents = DEFAULT.arrange(model.contents(), tp)
        plan = make_plan(contents.tensors, tp, sys.maxsize)
        manifest = replace(manifest, plan=plan, encodings=contents.encodings)
        return CutModel(manifest, list(contents.tensors.values()), self.side_files())

    def _converted(self, tp: int) -> CutModel:
        options, model = self.options, replace(self.source.model, carried=None)
        dtype = options.dtype
        if model.has_source_codes and not self.changes_values:
            dtype = None  # as with shards, it is the type to compute in, and the codes stay
        elif model.has_source_codes and not (dtype or options.quantize):
            raise UsageError(
                f"An adapter can't be merged into {' and '.join(encoding_names(model.encodings))} "
                "codes. Give a dtype to dequantize them, or quantize to round them anew, or do it "
                f"once with `{options.split_command(tp, '--dtype', 'bfloat16')}`."
            )
        source, changes = (
            replace(self.source, model=model),
            (dtype, options.quantize, self.adapters),
        )
        made = convert(self.location, source, DEFAULT, tp, sys.maxsize, *changes)
        side_files = SideFiles(self.location.label, None, made.side_files)
        return CutModel(made.manifest, made.tensors, side_files, made.files, made.notes)

    def _checked_folder(self, manifest: Manifest) -> Folder:
        location = self.location
        folder = Folder(location.fetch(manifest.side_files).absolute(), location, location.label)
        for name in manifest.side_files:
            if not (folder.has(name) and location.has(name)):
                raise MissingFile(f"{folder.label}/{name} is missing. Copy or download it again.")
        if self.options.verify:
            check_side_files(folder, manifest)
        # DeepSpeed unpickles any file on this list that doesn't end in .safetensors.
        where = f"{folder.label}/{DEEPSPEED_JSON}"
        listed = parse_object(folder.read(DEEPSPEED_JSON, limits.CONFIG_BYTES), where)
        if listed != json.loads(manifest.layout.extra_files(manifest.plan)[DEEPSPEED_JSON]):
            raise damaged(where, "it does not list this split's parts")
        check_edits(manifest, read_config(folder), folder.label)
        for name in filter(folder.has, EDITABLE):
            if record_of(folder.local_path(name)) != manifest.files.get(name):
                self.edited.append(name)
        return folder
