"""SGLang's loaders, on the CPU. Runs in SGLang's environment."""

# ruff: noqa: E402
import sys
from unittest import mock

sys.modules["sgl_kernel"] = mock.MagicMock()  # needs a GPU to import, and no loader calls it

import torch
from sglang.srt import distributed, runtime_context
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.eplb import expert_location
from sglang.srt.layers.dp_attention import initialize_dp_attention
from sglang.srt.layers.moe import initialize_moe_config
from sglang.srt.model_loader import loader
from sglang.srt.server_args import prepare_server_args

from support.engines import comparison

# Gemma 2's norms plus one, which only the default loader fills in. No CUDA or CPU kernel reads it.
PLACEHOLDERS = (".gemma_weight",)


def publish(arguments, rank):
    options = prepare_server_args(["--model-path", *arguments, "--device", "cpu"])
    ranks = runtime_context.SpawnRanks(world_rank=rank, gpu_id=rank)
    runtime_context.publish(options, role="weight_cache_daemon", ranks=ranks)  # loads, runs nothing
    return options


def join(rank, tp, address, arguments):
    options = publish(arguments, rank)
    distributed.init_distributed_environment(tp, rank, address, rank, "gloo")
    distributed.initialize_model_parallel()
    initialize_dp_attention(options)


def load(arguments):
    options = publish(arguments, torch.distributed.get_rank())
    assert options.tp_size == torch.distributed.get_world_size()
    initialize_moe_config()
    config, load_config = ModelConfig.from_server_args(options), LoadConfig(options.load_format)
    experts = expert_location.compute_initial_expert_location_metadata(config, moe_ep_rank=0)
    expert_location.set_global_expert_location_metadata(experts, allow_overwrite=True)
    shared = loader.resolve_model_shared_experts(config, load_config)
    with runtime_context.get_model().override(shared_experts=shared):
        return loader.get_model_loader(load_config, config).load_model(
            model_config=config, device_config=DeviceConfig("cpu")
        )


if __name__ == "__main__":
    comparison.main(join, load, PLACEHOLDERS)
