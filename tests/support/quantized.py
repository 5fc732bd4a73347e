"""Tiny quantized checkpoints of every kind, each beside the model of its dequantized values."""

import json
import re
from functools import partial

import torch

from support import packers
from support.models import read_tensors, write_checkpoint

LINEARS = r"layers\..*(_proj|_mqa|\.w[123])\.weight$"


def _compressed(form, **weights):
    plain = {key: value for key, value in weights.items() if not key.endswith("dtype")}
    groups = {"group_0": {"targets": ["Linear"], "weights": plain}}
    settings = {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}
    return partial(packers.compressed, form=form, **weights), settings | {"ignore": ["lm_head"]}


def _gptq(bits=4, size=64, act_order=False, version=1):
    settings = {"quant_method": "gptq", "bits": bits, "group_size": size, "desc_act": act_order}
    settings["checkpoint_format"] = "gptq" if version == 1 else "gptq_v2"
    return partial(
        packers.gptq, bits=bits, size=size, act_order=act_order, version=version
    ), settings


_FLOAT8 = {"num_bits": 8, "type": "float"}
_MX = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}
_GROUPS = {"strategy": "group", "group_size": 32}
# By kind: its packer, and its quantization_config.
KINDS = {
    "fp8 tensor": (
        partial(packers.fp8, shape=(), input_scale=()),
        {"quant_method": "fp8", "activation_scheme": "static"},
    ),
    "fp8 block": (
        partial(packers.fp8, tile=(64, 64), suffix=".weight_scale_inv"),
        {"quant_method": "fp8", "weight_block_size": [64, 64]},
    ),
    "fbgemm": (partial(packers.fp8, tile=(1, 0)), {"quant_method": "fbgemm_fp8"}),
    "mxfp8": (partial(packers.fp8, tile=(1, 32), exponents=True), {"quant_method": "mxfp8"}),
    "modelopt fp8": (partial(packers.fp8, shape=(), input_scale=()), {"quant_algo": "FP8"}),
    "modelopt nvfp4": (packers.modelopt_nvfp4, {"quant_algo": "NVFP4", "group_size": 16}),
    "awq": (packers.awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}),
    "gptq": _gptq(),
    "gptq act-order": _gptq(size=32, act_order=True),
    "gptq v2 by channel": _gptq(size=-1, version=2),
    "gptq8 v2 act-order": _gptq(8, act_order=True, version=2),
    "gptq8": _gptq(8),
    "ct fp8 channel": _compressed("float-quantized", strategy="channel", **_FLOAT8),
    "ct fp8 block": _compressed(
        "float-quantized", strategy="block", block_structure=[32, 32], **_FLOAT8
    ),
    "ct nvfp4": _compressed("nvfp4-pack-quantized", **packers.NVFP4),
    "ct mxfp4": _compressed("mxfp4-pack-quantized", num_bits=4, **_MX),
    "ct w4a16": _compressed("pack-quantized", num_bits=4, **_GROUPS),
    "ct w4a16 asymmetric": _compressed("pack-quantized", num_bits=4, symmetric=False, **_GROUPS),
    "ct w8a16": _compressed("pack-quantized", num_bits=8, strategy="channel"),
    "ct w8a8": _compressed("int-quantized", num_bits=8, strategy="channel"),
    "ct w8a8 asymmetric": _compressed("int-quantized", num_bits=8, symmetric=False, **_GROUPS),
}


def quantize(like, folder, kind, pattern=LINEARS, tensors=None, packer=None):
    """The quantized checkpoint and the dequantized one. `packer(name)` may choose for each."""
    torch.manual_seed(0)
    pack, settings = KINDS[kind]
    stored, exact = {}, dict(tensors or read_tensors(like))
    for name, weight in exact.items():
        if re.search(pattern, name):
            members, exact[name] = (packer(name) if packer else pack)(weight.float())
            stored |= {name.removesuffix(".weight") + s: tensor for s, tensor in members.items()}
        else:
            stored[name] = weight
    if kind == "modelopt nvfp4":  # as NVIDIA's older checkpoints declare it
        source = write_checkpoint(folder / "quantized", like, stored)
        (source / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    else:
        source = write_checkpoint(folder / "quantized", like, stored, quantization_config=settings)
    return source, write_checkpoint(folder / "exact", like, exact)
