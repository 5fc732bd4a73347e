"""vLLM's loaders, stopped before its kernels repack the weights. Runs in vLLM's environment."""

import sys
from unittest import mock

import torch
from vllm import ModelRegistry, distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.kernels import linear
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype

from support.engines import comparison

DEVICE = current_platform.device_type
ALWAYS = ("--enforce-eager", "--moe-backend", "auto", "--skip-tokenizer-init")
ALWAYS += ("--allow-deprecated-quantization",)
if DEVICE == "cuda":  # the other executors want a GPU for each rank
    ALWAYS += ("--distributed-executor-backend", "external_launcher", "--disable-custom-all-reduce")
PARSER = EngineArgs.add_cli_args(FlexibleArgumentParser())

# Scales for a KV cache that has none. 0.31 starts them at 1 and later releases at -1, which they
# then replace with 1.
PLACEHOLDERS = (".q_scale",)
# Models' classes import these, and no loader uses them.
_WITH_TORCHVISION = """image_processing_gemma3 image_processing_qwen2_vl video_processing_qwen2_vl
video_processing_qwen3_vl image_processing_gemma4 video_processing_gemma4 image_processing_llama4"""


class _InThisProcess(dict):
    """vLLM would start an interpreter to inspect each class, unless it is registered loaded."""

    def __getitem__(self, name):
        if hasattr(lazy := super().__getitem__(name), "module_name"):
            ModelRegistry.register_model(name, lazy.load_model_cls())
        return super().__getitem__(name)


def config_of(arguments):
    options = PARSER.parse_args(["--model", *arguments, *ALWAYS])
    return EngineArgs.from_cli_args(options).create_engine_config()


def join(rank, tp, address, arguments):
    config = config_of(arguments)
    config.model_config = None  # for a dense one, it would make no group for experts
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(tp, rank, address, rank, "gloo")
        distributed.ensure_model_parallel_initialized(tp, 1)


def load(arguments):
    config = config_of(arguments)
    tp = distributed.get_tensor_model_parallel_world_size()
    assert config.parallel_config.tensor_parallel_size == tp
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        with torch.device("cpu"):
            model = initialize_model(config)
        get_model_loader(config.load_config).load_weights(model, config.model_config)
    return model


def prepare():
    ModelRegistry.models = _InThisProcess(ModelRegistry.models)
    if DEVICE == "cpu":
        _build_without_kernels()


def _build_without_kernels():
    from vllm.platforms.cpu import CpuPlatform

    # Newer releases insist here on triton-cpu, which is not on PyPI, and which no loader uses.
    CpuPlatform.check_and_update_config = staticmethod(
        mock.patch("vllm.triton_utils.HAS_TRITON", True)(CpuPlatform.check_and_update_config)
    )
    # No layer is built without a kernel that could run it, and this one wants a processor with AMX.
    # Its name and its module differ between releases.
    (kernel,) = (kind for name, kind in vars(linear).items() if name.startswith("CPUFp8Block"))
    kernel.is_supported = lambda *_: (True, None)
    for name in _WITH_TORCHVISION.split():
        family = name.partition("_processing_")[2]
        sys.modules[f"transformers.models.{family}.{name}"] = mock.MagicMock()


if __name__ == "__main__":
    prepare()
    comparison.main(join, load, PLACEHOLDERS)
