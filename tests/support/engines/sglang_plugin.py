"""shardprep's plugin against SGLang's default loader. Runs in SGLang's environment."""

# isort: off
from support.engines import comparison, packed, sglang_loaders  # first: it lets SGLang be imported
# isort: on

import json
import sys
import traceback
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt import runtime_context
from sglang.srt.configs import deepseek_v4, quant_utils, update_config
from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.model_loader import loader, weight_utils
from sglang.srt.models.deepseek_common import deepseek_weight_loader
from sglang.srt.models.registry import ModelRegistry  # noqa: F401  (before the ranks are forked)
from sglang.srt.plugins import load_plugins
from sglang.srt.speculative import pp_draft_embedding

from shardprep.engines.packing import held_as_codes
from shardprep.engines.sglang import quantization
from shardprep.engines.sglang.detection import has_shards


def load(arguments, how="", to=None, on_a_gpu=False):
    config, load_config = sglang_loaders.configs_of(arguments, is_draft=how.endswith("draft"))
    if how == "headers":
        return answers_from_headers(config.model_path)
    if how == "padded":  # as its runner does on a CPU
        config = update_config.adjust_config_with_unaligned_cpu_tp(config, load_config, 2)
    if how == "untouched":
        assert type(loader.get_model_loader(load_config, config)).__module__ == loader.__name__
    with ExitStack() as stack:
        for target, name, value in stand_ins(config, how, on_a_gpu):
            stack.enter_context(mock.patch.object(target, name, value))
        torch.manual_seed(0)
        model = sglang_loaders.build(config, load_config)
    if how == "last stage's draft":
        pp_draft_embedding.load_draft_embedding_from_checkpoint(
            model, config.model_path, revision=None, load_config=load_config
        )
    if to:
        update(model, config, load_config, to)
    return comparison.tensors_of(model)


def stand_ins(config, how, on_a_gpu):
    if on_a_gpu:
        yield quantization, "is_cuda", lambda: True
        yield quantization, "get_device_capability", lambda: (9, 0)
    if config.quantization or on_a_gpu:  # the kernels that repack the weights need a GPU
        yield loader.DefaultModelLoader, "postprocess_weights", mock.Mock()
        yield compressed_tensors, "_is_cpu", False  # so that it chooses the schemes of an H100
        yield compressed_tensors.CompressedTensorsConfig, "_check_scheme_supported", mock.Mock()
    if how == "threads":  # as the few models do that never ask
        yield deepseek_weight_loader, "should_async_load", lambda weight: True


def answers_from_headers(address):
    names = "\n".join(sorted(weight_utils.inspect_safetensors_tensor_names(address)))
    answers = {
        "names": list(names.encode()),
        "has FP4": deepseek_v4.try_detect_fp4_experts(address),
    }
    # It goes by the first name in the header, which in the original is that of a scale.
    assert quant_utils.has_fp8_weights_in_checkpoint(address) or not has_shards(address, None)
    return {name: torch.tensor(answer) for name, answer in answers.items()}


def update(model, config, load_config, address):
    """The model is spoilt first, so only the update or its rollback can make it right."""
    before = {name: tensor.clone() for name, tensor in comparison.tensors_of(model).items()}
    for parameter in () if held_as_codes(model) else model.parameters():  # which it refuses
        parameter.data.mul_(2)
    updater = WeightUpdater(
        tp_rank=runtime_context.get_parallel().tp_rank,
        device="cpu",
        gpu_id=0,
        model_config=config,
        custom_weight_loaders={},
        get_model=lambda: model,
        update_model_fields=mock.Mock(),
        recapture_cuda_graph=mock.Mock(),
        get_model_runner=lambda: SimpleNamespace(load_config=load_config),
    )
    succeeded, message = updater.update_weights_from_disk(address, "auto")
    if not succeeded:
        assert not list(comparison.differences(before, comparison.tensors_of(model)))
        raise RuntimeError(message)


def problems_of(case):
    common, how = case["arguments"], case.get("how", "")
    on_a_gpu = case.get("on_a_gpu", False)
    try:
        expected = load([case["original"], *common, *case.get("own", ())], how, None, on_a_gpu)
    except Exception:
        return 0, ["SGLang itself: " + traceback.format_exc(limit=-1).strip()[-400:]]
    try:
        found = load([case["ours"], *common, *case.get("more", ())], how, case.get("to"), on_a_gpu)
    except Exception:
        return 0, [traceback.format_exc(limit=-2)[-1200:].strip()]
    compare = packed.value_differences if how == "values" else comparison.differences
    return len(found), list(compare(expected, found))


def check_all(rank, size, address, cases):
    sglang_loaders.join(rank, size, address, [cases[0]["original"], *cases[0]["arguments"]])
    torch.use_deterministic_algorithms(True)  # so that what nobody fills is alike in both
    failed = [comparison.is_wrong(case, case["ranks"], *problems_of(case)) for case in cases]
    torch.distributed.barrier()
    sys.exit(any(failed) and rank == 0)


if __name__ == "__main__":
    load_plugins()
    cases, is_right = json.loads(Path(sys.argv[1]).read_text()), True
    packed.write_references(cases)
    for _, own in groupby(sorted(cases, key=lambda case: case["ranks"]), lambda c: c["ranks"]):
        is_right &= comparison.in_ranks(2, check_all, list(own))
    sys.exit(not is_right)
