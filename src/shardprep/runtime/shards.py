"""The two ways to load shards."""

from contextlib import closing
from typing import Any, NoReturn

import deepspeed
import torch
import torch.distributed as dist
import transformers

from shardprep import families
from shardprep.base.dtypes import NAMES, parse_dtype
from shardprep.base.errors import ShardprepError
from shardprep.base.messages import say
from shardprep.checkpoints.checkpoint import read_config
from shardprep.encodings.settings import without_settings
from shardprep.layouts.deepspeed import DEEPSPEED_JSON, RECEIVER
from shardprep.runtime.loading.rank_files import find_rank_files
from shardprep.runtime.loading.reader import Reader
from shardprep.runtime.loading.receiver import INJECTION_POLICY, Receiver
from shardprep.runtime.loading.room import check_room
from shardprep.runtime.loading.slots import TORCH_TYPES, dtypes_of, make_slots
from shardprep.runtime.lockstep.replica import keep_in_step
from shardprep.runtime.model.packing import Packing
from shardprep.runtime.model.skeleton import build_skeleton
from shardprep.runtime.model.surgery import cut_model, model_options
from shardprep.runtime.processor import load_processor
from shardprep.runtime.ranks.memory import free_memory
from shardprep.runtime.ranks.world import join
from shardprep.shards.side_files import has_tokenizer
from shardprep.storage.addresses import StrPath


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
        round_activations: bool = False,
    ) -> None:
        wanted = None if dtype is None else parse_dtype(dtype)
        self._world, device = join()
        self._files = find_rank_files(self._world, path, revision, token, cache_dir)
        self._attn_implementation, self._rounds = attn_implementation, round_activations
        tp = self._files.manifest.plan.tp
        self._group = self._world.group(tp, device)
        self._dtype = self._agree_on_dtype(wanted)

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

    def tokenizer(self, **options: Any) -> Any:
        """The tokenizer stored with the shards. `options` go to `AutoTokenizer.from_pretrained`."""
        folder = self._files.folder
        if not has_tokenizer(folder.names()):
            raise ShardprepError(
                f"{folder.label} has no tokenizer. Split again with --tokenizer MODEL --force."
            )
        options["trust_remote_code"] = False
        return transformers.AutoTokenizer.from_pretrained(folder.path, **options)

    def processor(self, **options: Any) -> Any:
        """The stored processor of images and text. `options` go to `AutoProcessor`."""
        return load_processor(self._files.folder, options)

    def _build_model(self, reader: Reader | None) -> Any:
        files, manifest = self._files, self._files.manifest
        with self._world.together():  # before any rank has taken memory that they share
            config, free = read_config(files.folder), free_memory(self.device)
            packing = Packing(manifest, families.describe(config), self.rank, self._rounds)
            blueprint, logical = packing.blueprint, packing.logical()
        with self._world.together():
            if reader:
                reader.start(blueprint, self._dtype, free)
            options = model_options(blueprint, logical)
            if self._attn_implementation:
                options["attn_implementation"] = self._attn_implementation
            model = build_skeleton(
                files.folder.path, without_settings(config), blueprint, self._dtype, options
            )
            cut_model(model, blueprint, logical, self._group, self.device)
            packing.empty(model, dtypes_of(model))
            slots = make_slots(model, packing, manifest, self.rank, self.device)
            check_room(slots, packing, manifest, free, self.device)
        receiver = Receiver(model, slots, packing, files, self._world, self.device)
        keep_in_step(model, blueprint, self._group, self.device, receiver.require_loaded)
        model.save_pretrained = model.push_to_hub = model.resize_token_embeddings = _whole_only
        return model

    def _agree_on_dtype(self, wanted: str | None) -> torch.dtype:
        code = wanted or self._files.manifest.dtype
        usable = TORCH_TYPES[code] in deepspeed.get_accelerator().supported_dtypes()
        votes = self._world.gather((code, usable))
        if len({code for code, _ in votes}) > 1:
            raise ShardprepError(
                "The ranks asked for different dtypes. Give them all the same one."
            )
        if all(usable for _, usable in votes):
            return TORCH_TYPES[code]
        if wanted:
            raise ShardprepError(f"This device can't run {NAMES[code]}. Use float32 instead.")
        if self._world.rank == 0:
            say(f"This device can't run {NAMES[code]}, so the weights are loaded as float32.")
        return torch.float32


def load(
    path: StrPath,
    *,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: StrPath | None = None,
    attn_implementation: str | None = None,
    verify: bool = False,
    round_activations: bool = False,
) -> Any:
    """Load this rank's share and return DeepSpeed's `InferenceEngine`. Call it on every rank.

    `engine.module` is the transformers model. `verify` also checks every checksum on the way.
    """
    shards = Shards(
        path,
        dtype=dtype,
        revision=revision,
        token=token,
        cache_dir=cache_dir,
        attn_implementation=attn_implementation,
        round_activations=round_activations,
    )
    return engine_of(shards, verify)


def engine_of(shards: Shards, verify: bool = False) -> Any:
    with closing(Reader(shards._files, shards.rank, shards.device, verify)) as reader:
        model = shards._build_model(reader)
        with shards._world.together():
            if verify:
                shards._files.check_side_files()
            reader.fill(getattr(model, RECEIVER))
        try:
            return deepspeed.init_inference(model, **shards.options)
        except Exception as error:
            getattr(model, RECEIVER).abandon(error)
            raise


def _whole_only(*args: Any, **kwargs: Any) -> NoReturn:
    raise ShardprepError(
        "This model holds one rank's share, so it can't be saved or resized. For an ordinary "
        "checkpoint, run `shardprep merge SHARDS --output DIR`."
    )
