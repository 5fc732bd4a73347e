"""The two ways to load a model.

Nothing here imports torch until it is called, so that the disk and the GPU work during the imports.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

from shardprep import families
from shardprep.base.dtypes import NAMES, parse_dtype
from shardprep.base.errors import ShardprepError
from shardprep.base.garbage import no_collections
from shardprep.base.messages import say
from shardprep.engines.deepspeed.driver import likely_context
from shardprep.engines.deepspeed.overrides import as_json, overridden
from shardprep.layouts.deepspeed import DEEPSPEED_JSON, RECEIVER
from shardprep.loader.read_ahead import ReadAhead, likely_files
from shardprep.loader.source import Adapters, LoadOptions
from shardprep.shards.old_formats import stored_form
from shardprep.shards.side_files import has_tokenizer, is_processor_file, is_tokenizer_file
from shardprep.storage.addresses import StrPath

if TYPE_CHECKING:
    import torch
    import torch.distributed as dist

    from shardprep.engines.deepspeed.reader import Reader


class Shards:
    """One rank's view of shards, or of any model that `split` takes. Every rank must make one.

    `path` is a folder, a Hub id or a bucket's URL. `tp` is by default that of the shards, or for a
    checkpoint the launch's size. `dtype` casts while loading, and `quantize` and `adapter` give the
    values that they give in `split`. docs/loading.md has the other arguments.

    Attributes:
        checkpoint: what to pass as `deepspeed.init_inference(checkpoint=...)`: the path of the
            shards' JSON, or None if DeepSpeed can't read this rank's share from any files, as with
            compressed shards or at another tp. `empty_model()` then reads the weights itself.
        options: the other keyword arguments for that call.
        device: where this rank's weights and inputs go.
        rank: this process's place in its replica, from 0 to tp - 1.
        group: the process group of this replica's ranks.
        replica: which replica this process belongs to.
        replicas: how many there are: the world size over tp.
    """

    def __init__(
        self,
        path: StrPath,
        *,
        dtype: str | torch.dtype | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: StrPath | None = None,
        attn_implementation: str | None = None,
        verify: bool = True,
        round_activations: bool = False,
        cuda_graph: bool = False,
        config: Mapping[str, Any] | StrPath | None = None,
        tp: int | None = None,
        quantize: str | None = None,
        adapter: Adapters = None,
    ) -> None:
        wanted = None if dtype is None else parse_dtype(dtype)
        base, overrides = (
            (config, None) if isinstance(config, str | os.PathLike) else (None, config)
        )
        self._overrides = as_json(overrides)
        self._choices = attn_implementation, round_activations, bool(cuda_graph)
        options = LoadOptions(
            path, tp, wanted, quantize, adapter, base, revision, token, cache_dir, verify
        )
        read_ahead = ReadAhead()
        weakref.finalize(self, read_ahead.close)
        read_ahead.start(*likely_files(path, tp))
        with no_collections(), likely_context():
            from shardprep.engines.deepspeed.opening import open_source
            from shardprep.engines.deepspeed.reader import INJECTION_POLICY
            from shardprep.parallel.ranks.world import join

            self._world, device = join()
            self._agree_on(options)
            source = self._source = open_source(self._world, options)
        if source.parts:
            read_ahead.start(sorted(filter(None, (part.path for part in source.parts))))
        elif not source.stored.manifest:
            read_ahead.start([f.path for f in source.stored.source.files if f.path], shared=True)
        tp = source.rank.among
        self._group = self._world.group(tp, device)
        self._dtype = self._usable_dtype(wanted, device)

        self.device: torch.device = device
        self.rank: int = self._group.rank
        self.group: dist.ProcessGroup = self._group.compute
        self.replica: int = self._group.replica
        self.replicas: int = self._world.size // tp
        self.checkpoint: str | None = None
        base_dir = ""
        if source.is_as_stored and (folder := source.stored.folder):
            self.checkpoint = str(folder.path / DEEPSPEED_JSON)
            base_dir = str((folder.path / source.parts[0].name).parent)
        self.options: dict[str, Any] = {
            "base_dir": base_dir,
            "tensor_parallel": {"tp_size": tp, "mpu": self._group},
            "dtype": self._dtype,
            "max_out_tokens": 2**31 - 1,  # only a limit on prompts here; it reserves nothing
            "injection_policy": dict(INJECTION_POLICY),
        }
        if self.replicas > 1 and self._world.rank == 0:
            say(
                f"{self._world.size} ranks at tp={tp} form {self.replicas} independent "
                "replicas, each with its own prompts and random stream."
            )

    def empty_model(self) -> Any:
        """This rank's transformers model with no weights yet, for `deepspeed.init_inference`."""
        from shardprep.engines.deepspeed.reader import Reader

        source = self._source
        if source.is_as_stored:
            with self._world.together():  # into the folder, where DeepSpeed's own loader will look
                source.parts[0].location.fetch([part.name for part in source.parts])
        return self._build_model(Reader(source, self.device), not source.is_as_stored)

    @no_collections()
    def tokenizer(self, **options: Any) -> Any:
        """The model's tokenizer. `options` go to `AutoTokenizer.from_pretrained`."""
        import transformers

        self._source.stored.refuse_added(is_tokenizer_file)
        with self._source.model.side_files.opened() as folder:
            if not has_tokenizer(folder.names()):
                raise self._source.stored.no_tokenizer()
            options["trust_remote_code"] = False
            return transformers.AutoTokenizer.from_pretrained(folder.path, **options)

    def processor(self, **options: Any) -> Any:
        """The model's processor of images and text. `options` go to `AutoProcessor`."""
        from shardprep.engines.deepspeed.processor import load_processor

        self._source.stored.refuse_added(is_processor_file)
        with self._source.model.side_files.opened() as folder:
            return load_processor(folder, options)

    @no_collections()
    def _build_model(self, reader: Reader, reads_directly: bool) -> Any:
        """If it `reads_directly`, DeepSpeed is left with no file to open."""
        from shardprep.engines.deepspeed.warm_up import warming_up
        from shardprep.loader.memory import free_memory

        source, world, group, device = self._source, self._world, self._group, self.device
        with ExitStack() as on_failure:
            on_failure.callback(reader.close)
            with world.together():  # before any rank has taken memory that they share
                config = overridden(source.model.side_files.config(), self._overrides)
                blueprint, free = families.describe(config), free_memory(device)
            # A whole checkpoint passes through the page cache, which needs the room more.
            with warming_up(group, device, self._dtype, kernels=bool(source.stored.manifest)):
                with world.together():
                    if reads_directly:
                        stored = stored_form(source.model.manifest, blueprint)[0]
                        reader.start(stored, self._dtype, free)
                    from shardprep.engines.deepspeed.building import Choices, build_model
                choices = Choices(self._dtype, *self._choices)
                model = build_model(
                    source, reader, config, blueprint, choices, world, group, device, free
                )
            if reads_directly:
                with world.together():
                    getattr(model, RECEIVER).read_directly()
            on_failure.pop_all()
        return model

    def _agree_on(self, options: LoadOptions) -> None:
        mine = {
            "dtypes": options.dtype,
            "tp=": options.tp,
            "quantize=": options.quantize,
            "config=": ascii(self._overrides),
            "cuda_graph=": self._choices[-1],
        }
        everyone = self._world.gather(mine)
        for name, value in mine.items():
            if any(theirs[name] != value for theirs in everyone):
                raise ShardprepError(
                    f"The ranks asked for different {name}. Give them all the same one."
                )

    def _usable_dtype(self, wanted: str | None, device: torch.device) -> torch.dtype:
        import deepspeed

        from shardprep.loader.transfer import TORCH_TYPES

        code = wanted or self._source.model.manifest.dtype
        usable = TORCH_TYPES[code] in deepspeed.get_accelerator().supported_dtypes()
        if all(self._world.gather(usable)):
            emulated = code == "BF16" and any(self._world.gather(_emulates_bfloat16(device)))
            if emulated and self._world.rank == 0:
                say(
                    "GPUs older than Ampere only emulate bfloat16, which is slow. If the model's "
                    'values fit float16, load with dtype="float16", or split with --dtype float16.'
                )
            return TORCH_TYPES[code]
        if wanted:
            raise ShardprepError(f"This device can't run {NAMES[code]}. Use float32 instead.")
        if self._world.rank == 0:
            say(f"This device can't run {NAMES[code]}, so the weights are loaded as float32.")
        return TORCH_TYPES["F32"]


def _emulates_bfloat16(device: torch.device) -> bool:
    import torch

    return device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)


def load(
    path: StrPath,
    *,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: StrPath | None = None,
    attn_implementation: str | None = None,
    verify: bool = True,
    round_activations: bool = False,
    cuda_graph: bool = False,
    config: Mapping[str, Any] | StrPath | None = None,
    tp: int | None = None,
    quantize: str | None = None,
    adapter: Adapters = None,
) -> Any:
    """Load this rank's share and return DeepSpeed's `InferenceEngine`. Call it on every rank.

    The arguments are those of `Shards`. `engine.module` is the transformers model. Every byte that
    is read from shards is checked, unless `verify` is false.
    """
    shards = Shards(
        path,
        dtype=dtype,
        revision=revision,
        token=token,
        cache_dir=cache_dir,
        attn_implementation=attn_implementation,
        verify=verify,
        round_activations=round_activations,
        cuda_graph=cuda_graph,
        config=config,
        tp=tp,
        quantize=quantize,
        adapter=adapter,
    )
    return engine_of(shards)


@no_collections()
def engine_of(shards: Shards) -> Any:
    import deepspeed

    from shardprep.engines.deepspeed.reader import Reader

    with closing(Reader(shards._source, shards.device)) as reader:
        model = shards._build_model(reader, reads_directly=True)
        try:
            return deepspeed.init_inference(model, **shards.options)
        except Exception as error:
            getattr(model, RECEIVER).abandon(error)
            raise
