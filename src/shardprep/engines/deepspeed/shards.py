"""The two ways to load shards.

Nothing here imports torch until it is called, so that the disk and the GPU work during the imports.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

from shardprep import families
from shardprep.base.dtypes import NAMES, parse_dtype
from shardprep.base.errors import ShardprepError
from shardprep.base.garbage import no_collections
from shardprep.base.messages import say
from shardprep.checkpoints.checkpoint import read_config
from shardprep.engines.deepspeed.driver import likely_context
from shardprep.engines.deepspeed.overrides import as_json, overridden
from shardprep.layouts.deepspeed import DEEPSPEED_JSON, RECEIVER
from shardprep.loader.read_ahead import ReadAhead, likely_parts
from shardprep.shards.old_formats import stored_form
from shardprep.shards.side_files import has_tokenizer, is_processor_file, is_tokenizer_file
from shardprep.storage.addresses import StrPath

if TYPE_CHECKING:
    import torch
    import torch.distributed as dist

    from shardprep.engines.deepspeed.reader import Reader


class Shards:
    """One rank's view of a shard folder or Hub repo. Every rank of the launch must make one.

    Attributes:
        checkpoint: the path to pass as `deepspeed.init_inference(checkpoint=...)`.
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
        config: Mapping[str, Any] | None = None,
    ) -> None:
        wanted, self._overrides = None if dtype is None else parse_dtype(dtype), as_json(config)
        self._choices = attn_implementation, round_activations, bool(cuda_graph)
        read_ahead = ReadAhead()
        weakref.finalize(self, read_ahead.close)
        read_ahead.start(likely_parts(path))
        with no_collections(), likely_context():
            from shardprep.engines.deepspeed.rank_files import find_rank_files
            from shardprep.engines.deepspeed.reader import INJECTION_POLICY
            from shardprep.parallel.ranks.world import join

            self._world, device = join()
            self._files = find_rank_files(self._world, path, revision, token, cache_dir, verify)
        read_ahead.start(file.path for _, file in self._files.parts if file.path)
        tp = self._files.manifest.plan.tp
        self._group = self._world.group(tp, device)
        self._dtype = self._agree_on_settings(wanted, device)

        self.device: torch.device = device
        self.rank: int = self._group.rank
        self.group: dist.ProcessGroup = self._group.compute
        self.replica: int = self._group.replica
        self.replicas: int = self._world.size // tp
        folder = self._files.folder.path
        self.checkpoint: str = str(folder / DEEPSPEED_JSON)
        self.options: dict[str, Any] = {
            "base_dir": str((folder / self._files.parts[0][0].name).parent),
            "tensor_parallel": {"tp_size": tp, "mpu": self._group},
            "dtype": self._dtype,
            "max_out_tokens": 2**31 - 1,  # only a limit on prompts here; it reserves nothing
            "injection_policy": dict(INJECTION_POLICY),
        }
        if self.replicas > 1 and self._world.rank == 0:
            say(
                f"{self._world.size} ranks on tp={tp} shards form {self.replicas} independent "
                "replicas, each with its own prompts and random stream."
            )

    def empty_model(self) -> Any:
        """This rank's transformers model with no weights yet, for `deepspeed.init_inference`."""
        with self._world.together():
            self._files.fetch_parts()
        return self._build_model(None)

    @no_collections()
    def tokenizer(self, **options: Any) -> Any:
        """The tokenizer stored with the shards. `options` go to `AutoTokenizer.from_pretrained`."""
        import transformers

        folder = self._files.folder
        self._files.refuse_added(is_tokenizer_file)
        if not has_tokenizer(folder.names()):
            raise ShardprepError(
                f"{folder.label} has no tokenizer. Split again with --tokenizer MODEL --force."
            )
        options["trust_remote_code"] = False
        return transformers.AutoTokenizer.from_pretrained(folder.path, **options)

    def processor(self, **options: Any) -> Any:
        """The stored processor of images and text. `options` go to `AutoProcessor`."""
        from shardprep.engines.deepspeed.processor import load_processor

        self._files.refuse_added(is_processor_file)
        return load_processor(self._files.folder, options)

    @no_collections()
    def _build_model(self, reader: Reader | None) -> Any:
        from shardprep.engines.deepspeed.warm_up import warming_up
        from shardprep.loader.memory import free_memory

        files, world = self._files, self._world
        with world.together():  # before any rank has taken memory that they share
            config = overridden(read_config(files.folder), self._overrides)
            blueprint, free = families.describe(config), free_memory(self.device)
        with warming_up(self._group, self.device, self._dtype):
            with world.together():
                if reader:
                    reader.start(stored_form(files.manifest, blueprint)[0], self._dtype, free)
                from shardprep.engines.deepspeed.building import Choices, build_model
            choices = Choices(self._dtype, *self._choices)
            return build_model(
                files, config, blueprint, choices, world, self._group, self.device, free
            )

    def _agree_on_settings(self, wanted: str | None, device: torch.device) -> torch.dtype:
        """Returns the dtype."""
        import deepspeed

        from shardprep.loader.transfer import TORCH_TYPES

        code = wanted or self._files.manifest.dtype
        usable = TORCH_TYPES[code] in deepspeed.get_accelerator().supported_dtypes()
        mine = {"dtypes": code, "config=": ascii(self._overrides), "cuda_graph=": self._choices[-1]}
        votes = self._world.gather((mine, usable))
        for name, value in mine.items():
            if any(theirs[name] != value for theirs, _ in votes):
                raise ShardprepError(
                    f"The ranks asked for different {name}. Give them all the same one."
                )
        if all(usable for _, usable in votes):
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
    config: Mapping[str, Any] | None = None,
) -> Any:
    """Load this rank's share and return DeepSpeed's `InferenceEngine`. Call it on every rank.

    `engine.module` is the transformers model. Every byte is checked, unless `verify` is false.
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
    )
    return engine_of(shards)


@no_collections()
def engine_of(shards: Shards) -> Any:
    import deepspeed

    from shardprep.engines.deepspeed.reader import Reader

    with closing(Reader(shards._files, shards.device)) as reader:
        model = shards._build_model(reader)
        with shards._world.together():
            reader.fill(getattr(model, RECEIVER))
        try:
            return deepspeed.init_inference(model, **shards.options)
        except Exception as error:
            getattr(model, RECEIVER).abandon(error)
            raise
