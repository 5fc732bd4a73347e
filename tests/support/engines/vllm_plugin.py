"""`--load-format shardprep` against vLLM's default loader. Runs in vLLM's environment."""

import gc
import json
import os
import sys
import traceback
from contextlib import contextmanager, nullcontext
from itertools import groupby
from pathlib import Path
from unittest import mock

import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.model_loader import get_model_loader, reload, utils
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability, PlatformEnum
from vllm.utils.torch_utils import set_default_torch_dtype

from shardprep.loader.read_ahead import ReadAhead
from shardprep.shards.parts import Part
from support.engines import comparison, packed, vllm_loaders
from support.engines.vllm_loaders import DEVICE, config_of


def join(rank, size, address, arguments):
    # On a GPU all ranks share the first, so NCCL must take them for separate hosts.
    os.environ.update(RANK=str(rank), NCCL_HOSTID=f"rank-{rank}", LOCAL_RANK="0")
    config, backend = config_of(arguments), {"cpu": "gloo", "cuda": "nccl"}[DEVICE]
    config.model_config, parallel = None, config.parallel_config
    distributed.set_custom_all_reduce(False)
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(size, rank, address, 0, backend)
        sizes = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        distributed.ensure_model_parallel_initialized(*sizes)


def on_a_gpu(function):
    changes = {
        "_enum": PlatformEnum.CUDA,
        "get_device_capability": classmethod(lambda *_, **__: DeviceCapability(8, 0)),
        "num_compute_units": classmethod(lambda *_, **__: 108),
    }
    return mock.patch.multiple(type(current_platform), **changes)(function)


@on_a_gpu
def repack(model, model_config, loader=None):
    """As a start does, less Marlin's shuffle. With `loader`, it is then emptied and reloaded."""

    def shuffled(b_q_weight, size_k, **_):
        return b_q_weight.reshape(size_k // 16, -1).clone()

    with mock.patch("vllm._custom_ops.gptq_marlin_repack", shuffled):
        utils.process_weights_after_loading(model, model_config, torch.device(DEVICE))
        if loader:
            for name, parameter in model.named_parameters():
                if name.endswith(("weight", "packed", "weight_scale", "bias")):
                    parameter.data.zero_()
            reload.initialize_layerwise_reload(model)
            model.load_weights(loader.get_all_weights(model_config, model))
            reload.finalize_layerwise_reload(model, model_config)


@contextmanager
def as_if_on_a_gpu():
    """For the 8-bit layers alone, which choose an A100's kernels and are never run."""
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
        CompressedTensorsMoEMethod,
    )

    from shardprep.engines.vllm import quantization

    def for_experts(config, layer, layer_name, choose=CompressedTensorsMoEMethod.get_moe_method):
        config._add_fused_moe_to_target_scheme_map()
        is_float = config.get_scheme_dict(layer, f"{layer_name}.0.down_proj") is None
        return (choose if is_float else on_a_gpu(choose))(config, layer, layer_name)

    linears = compressed_tensors.CompressedTensorsLinearMethod
    with (
        mock.patch.object(quantization, "objection", on_a_gpu(quantization.objection)),
        mock.patch.object(linears, "create_weights", on_a_gpu(linears.create_weights)),
        mock.patch.object(CompressedTensorsMoEMethod, "get_moe_method", for_experts),
    ):
        yield


_FLOATS_FOR = {"floats for linears": ".self_attn.", "floats for experts": ".experts."}


class _Floats:
    """Some layers' weights, as a trainer sends them to a running engine."""

    def __init__(self, loader, part):
        self._loader, self._part = loader, part

    def get_all_weights(self, *arguments):
        for name, tensor in self._loader.get_all_weights(*arguments):
            if self._part in name and not name.endswith("_scale"):
                yield name, tensor.bfloat16()


def load(arguments, how):
    config = config_of(arguments)
    model_config = config.model_config
    if how == "draft":
        model_config = config.speculative_config.draft_model_config
    with set_current_vllm_config(config), set_default_torch_dtype(model_config.dtype):
        torch.manual_seed(0)
        loader = get_model_loader(config.load_config)
        with torch.device(DEVICE):
            model = loader.create_model(config, model_config)
        if how == "reload":
            model.load_weights(loader.get_all_weights(model_config, model))
        else:
            loader.load_weights(model, model_config)
        if how == "repacked":
            repack(model, model_config, loader if "shardprep" in arguments else None)
        if how in _FLOATS_FOR and "shardprep" in arguments:
            rotary_embedding._ROPE_DICT.clear()  # a refused reload leaves these with no values
            repack(model, model_config, _Floats(loader, _FLOATS_FOR[how]))
    return comparison.tensors_of(model)


def _watched(kind, method):
    return mock.patch.object(kind, method, autospec=True, side_effect=getattr(kind, method))


def problems_of(case):
    gc.collect()  # the last case's models
    common, how = case["arguments"], case.get("how")
    try:
        own = ["--load-format", "shardprep", *case["own"]] if "own" in case else []
        expected = load([case["original"], *common, *own], how)
    except Exception:
        return 0, [comparison.ITSELF + traceback.format_exc(limit=-1).strip()[-400:]]
    try:
        ours = [case["ours"], *common, "--load-format", "shardprep", *case.get("more", ())]
        with _watched(ReadAhead, "start") as early, _watched(Part, "note") as used:
            found = load(ours, how)
    except Exception:
        return 0, [traceback.format_exc(limit=-2)[-1200:].strip()]
    compare = packed.value_differences if how == "values" else comparison.differences
    problems = list(compare(expected, found))
    if "reads_ahead" in case:
        read = {path for call in early.call_args_list for path in call.args[1]}
        needed = {call.args[0].path for call in used.call_args_list}
        if read != (needed if case["reads_ahead"] else set()):
            problems.append(f"It read {read} ahead, and needed {needed}.")
    return len(found), problems


def check_all(rank, size, address, cases):
    vllm_loaders.prepare()
    join(rank, size, address, [cases[0]["original"], *cases[0]["arguments"]])
    gc.freeze()
    torch.use_deterministic_algorithms(True)  # so that what nobody fills is alike in both
    failed = []
    for case in cases:
        with as_if_on_a_gpu() if case.get("on_a_gpu") and DEVICE == "cpu" else nullcontext():
            failed.append(comparison.is_wrong(case, case["ranks"], *problems_of(case)))
    torch.distributed.barrier()
    sys.exit(any(failed) and rank == 0)


if __name__ == "__main__":
    cases, is_right = json.loads(Path(sys.argv[1]).read_text()), True
    packed.write_references(cases)
    for _, own in groupby(sorted(cases, key=lambda case: case["ranks"]), lambda c: c["ranks"]):
        is_right &= comparison.in_ranks(2, check_all, list(own), forked=DEVICE == "cpu")
    sys.exit(not is_right)
