"""Quantized checkpoints of the kinds that `--layout vllm` keeps, with settings as published."""

from functools import partial

from support import packers
from support.models import write_checkpoint
from support.quantized import KINDS, quantize

SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
_ROUTERS = [f"model.layers.{n}.{m}.gate" for n in (0, 1) for m in ("mlp", "block_sparse_moe")]


def _compressed(activations, **weights):
    float8 = {"num_bits": 8, "type": "float"}
    group = {
        "targets": ["Linear"],
        "weights": float8 | weights,
        "input_activations": float8 | activations,
    }
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    return settings | {"config_groups": {"group_0": group}, "ignore": ["lm_head", *_ROUTERS]}


def _gptq(size):
    return KINDS["gptq"][1] | {"sym": True, "group_size": size}


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": _ROUTERS}
_BLOCKS = partial(packers.fp8, tile=(128, 128))
# By name: its packer, and its quantization_config.
ENGINE_KINDS = {
    "FP8 by tensor": (partial(packers.fp8, shape=()), _FP8),
    "FP8 by tensor, static": KINDS["fp8 tensor"],
    "FP8 by block": (
        partial(_BLOCKS, suffix=".weight_scale_inv"),
        _FP8 | {"weight_block_size": [128, 128]},
    ),
    "compressed FP8 by tensor": (
        partial(packers.fp8, shape=(1,), input_scale=(1,)),
        _compressed({"strategy": "tensor", "dynamic": False}, strategy="tensor"),
    ),
    "compressed FP8 by channel": (
        KINDS["ct fp8 channel"][0],
        _compressed({"strategy": "token", "dynamic": True}, strategy="channel"),
    ),
    "compressed FP8 by block": (
        _BLOCKS,
        _compressed(
            {"strategy": "group", "group_size": 128, "dynamic": True},
            strategy="block",
            block_structure=[128, 128],
        ),
    ),
    "AWQ": (packers.awq, KINDS["awq"][1] | {"zero_point": True}),
    "GPTQ": (partial(packers.gptq, sym=True), _gptq(64)),
    "GPTQ by channel": (partial(packers.gptq, size=-1, sym=True), _gptq(-1)),
}


def quantize_for_engines(like, folder, kind, **options):
    packer, settings = ENGINE_KINDS[kind]
    source, _ = quantize(like, folder, "awq", packer=lambda name: packer, **options)
    return write_checkpoint(source, like, None, quantization_config=settings)
