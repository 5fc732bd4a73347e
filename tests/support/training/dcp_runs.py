"""Runs of real FSDP. `run` holds step 2, and `earlier` step 1."""

from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import FullyShardedDataParallelPlugin, PartialState
from accelerate.utils import save_fsdp_model, save_fsdp_optimizer
from torch.distributed.checkpoint._experimental.checkpoint_writer import (
    CheckpointWriter,
    CheckpointWriterConfig,
)
from torch.distributed.checkpoint._experimental.types import RankInfo
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from support.training import parts
from support.training.native import as_torchtitan


def train_all(root):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))

    def fsdp2(model):
        parts.wrap_layers(model)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        return model

    def fsdp1(model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)

    train(root / "fsdp2", "llama_tied", fsdp2, _under_model)
    train(root / "fsdp2_mixture", "deepseek_v3", fsdp2, _under_app)
    train(root / "fsdp1", "llama", fsdp1, _at_the_top)
    train(root / "accelerate", "llama", fsdp2, _with_accelerate)
    train(root / "last_axis", "qwen3_moe", lambda model: model, _cut_along_the_last_axis(mesh))
    _save_in_every_way(root / "writers", fsdp2)
    for name, release in (("llama", "0.2"), ("qwen3_moe", "0.4")):
        _save_as_torchtitan(root / f"torchtitan_{name}", name, release, mesh)


def _save_in_every_way(folder, shard):
    """Each way has a subfolder. `earlier/no_collectives` is of step 1."""
    model = shard(parts.begin(folder, "llama", vocab_size=510))  # equal shares on two ranks
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step, path in ((1, folder / "earlier"), (2, folder)):
        parts.take_step(model, optimizer, step)
        weights, moments = get_state_dict(model, optimizer)
        state = {"model": weights, "optimizer": moments, "note": "of no tensor"}
        dcp.save(state, checkpoint_id=path / "no_collectives", use_collectives=False)
    writers = {
        "file_for_each": {"single_file_per_rank": False},
        "safetensors": {"serialization_format": SerializationFormat.SAFETENSORS},
        "zstd": {"_extensions": [ZStandard()]},
    }
    for name, options in writers.items():
        writer = dcp.FileSystemWriter(folder / name, sync_files=False, **options)
        dcp.save({"model": weights, "note": "of no tensor"}, storage_writer=writer)
    dcp.async_save(weights, checkpoint_id=folder / "async").result()
    files = {name: 1 + index % 2 for index, name in enumerate(weights)}
    path = str(folder / "hugging_face")
    dcp.save(
        weights, storage_writer=dcp.HuggingFaceStorageWriter(path, files, save_distributed=True)
    )
    ranks = RankInfo(dist.get_rank(), dist.get_world_size())
    CheckpointWriter(CheckpointWriterConfig(), ranks).write(str(folder / "experimental"), state)
    parts.save_expected(folder, model)


def _save_as_torchtitan(folder, name, release, mesh):
    """Its two steps are `run/checkpoint/step-9` and `step-10`."""
    model = parts.begin(folder, name)
    for step in (9, 10):
        with torch.no_grad():
            model.model.norm.weight.mul_(1.5)
        whole = as_torchtitan(model, release)
        state = {key: distribute_tensor(t, mesh, [Shard(0)]) for key, t in whole.items()}
        state["train_state"] = {"step": step, "ntokens_seen": torch.tensor(step)}
        dcp.save(state, checkpoint_id=folder / f"run/checkpoint/step-{step}")
    parts.save_expected(folder, model)


def train(folder, name, shard, save):
    model = shard(parts.begin(folder, name))
    optimizer = torch.optim.AdamW(parts.in_two_groups(model), lr=0.01)
    for step, saved in ((1, "earlier"), (2, "run")):
        parts.take_step(model, optimizer, step)
        inner, keys = save(model, optimizer, folder / saved)
    if dist.get_rank() == 0:
        dcp_to_torch_save(folder / "run" / inner, folder / "expected.pt")
        state = torch.load(folder / "expected.pt", weights_only=False)
        for key in keys:
            state = state[key]
        torch.save({key: t for key, t in state.items() if "." in key}, folder / "expected.pt")


def _under_model(model, optimizer, path):
    weights, moments = get_state_dict(model, optimizer)
    rest = {"step": 2, "rng": torch.get_rng_state(), "arguments": SimpleNamespace(lr=1)}
    dcp.save({"model": weights, "optimizer": moments, "rest": rest}, checkpoint_id=path)
    return "", ["model"]


def _under_app(model, optimizer, path):
    weights, moments = get_state_dict(model, optimizer)
    average = {name: weight / 2 for name, weight in weights.items()}
    state = {"app": {"ema": average, "model": weights, "optim": moments}}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(path, thread_count=2))
    return "", ["app", "model"]


def _at_the_top(model, optimizer, path):
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({**weights, "optimizer": moments, "step": torch.tensor(2)}, checkpoint_id=path)
    return "", []


def _with_accelerate(model, optimizer, path):
    """What `Accelerator.save_state` calls. The Accelerator itself refuses FSDP on a CPU."""
    state = PartialState(cpu=True)
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    save_fsdp_model(plugin, state, model, path)
    save_fsdp_optimizer(plugin, state, optimizer, model, path)
    PartialState._reset_state()
    return "pytorch_model_fsdp_0", ["model"]


def _cut_along_the_last_axis(mesh):
    def save(model, optimizer, path):
        whole = parts.compiled(model).state_dict().items()
        cut = {name: distribute_tensor(t, mesh, [Shard(t.ndim - 1)]) for name, t in whole}
        dcp.save({"state_dict": cut}, checkpoint_id=path)
        return "", ["state_dict"]

    return save
