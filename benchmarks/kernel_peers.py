"""Maintained kernels, each as a function from a packed weight to its product with bfloat16."""

from functools import partial

import torch

from shardprep.ops import plain
from shardprep.ops.weight import unpack_nibbles


def torch_int8(weight):
    codes, scales = weight.codes[0].view(torch.int8), weight.scales.flatten().bfloat16()
    return lambda inputs: torch._weight_int8pack_mm(inputs, codes, scales)


def torch_int4(weight):
    """torchao's int4 is this kernel too. It has the first code in the high nibble."""
    codes, scales = weight.codes[0], weight.scales[0].float()
    codes = torch._convert_weight_to_int4pack(codes << 4 | codes >> 4, 8)
    table = torch.stack([scales.T, ((8.0 - weight.zeros[0]) * scales).T], -1).bfloat16()
    return lambda inputs: torch._weight_int4pack_mm(inputs, codes, weight.tile[1], table)


def torchao(config, weight):
    """It takes floats, so its error includes quantizing them again."""
    from torchao import quantization

    layer = torch.nn.Linear(weight.inputs, weight.outputs, bias=False, device="meta")
    layer.weight = torch.nn.Parameter(plain.dequantize(weight, torch.bfloat16)[0])
    quantization.quantize_(layer, getattr(quantization, config)())
    return layer


def gemlite(weight):
    from gemlite import helper

    codes, scales, dtype = weight.codes[0], weight.scales[0], torch.bfloat16
    if weight.kind == "int8":
        return helper.A16W8(dtype=dtype).from_weights(codes.view(torch.int8), scales=scales)
    if weight.kind == "e2m1":
        powers = scales.view(torch.float8_e8m0fnu)  # it would take bytes for their values
        return helper.A16W4_MXFP(dtype=dtype).from_packed_weights(codes, powers)
    codes = unpack_nibbles(codes, weight.inputs).contiguous()
    return helper.A16W4_HQQ_INT(dtype=dtype).from_weights(codes, scales, weight.zeros[0])


PEERS = {
    ("torch", "int8"): torch_int8,
    ("torch", "AWQ"): torch_int4,
    ("torchao", "int8"): partial(torchao, "Int8WeightOnlyConfig"),
    ("torchao", "FP8 by channel"): partial(torchao, "Float8WeightOnlyConfig"),
    ("GemLite", "int8"): gemlite,
    ("GemLite", "AWQ"): gemlite,
    ("GemLite", "MXFP4"): gemlite,
}
