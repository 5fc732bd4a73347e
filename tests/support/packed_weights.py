"""Random packed weights of every form, and their values worked out element by element."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import torch

from shardprep.ops.weight import PackedWeight

WHOLE = 2**20  # a tile's side that covers any weight
_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
_BYTES = np.arange(256, dtype=np.uint8)
CODE_VALUES = {
    "int8": _BYTES.view(np.int8),
    "uint8": _BYTES,
    "uint4": _BYTES[:16],
    "e4m3": _BYTES.view(ml_dtypes.float8_e4m3fn),
    "e5m2": _BYTES.view(ml_dtypes.float8_e5m2),
    "e2m1": np.array(_E2M1 + [-value for value in _E2M1]),
}

# name: kind, the scales' type, tile, and further options of random_weight
FORMS = {
    "int8": ("int8", torch.float32, (1, WHOLE), {}),
    "int8 by group": ("int8", torch.bfloat16, (1, 64), {"zeros": 3}),
    "GPTQ 8": ("uint8", torch.float16, (1, 128), {"zeros": "each"}),
    "FP8 by tensor": ("e4m3", torch.float32, (WHOLE, WHOLE), {}),
    "FP8 by channel": ("e4m3", torch.bfloat16, (1, WHOLE), {}),
    "FP8 by block": ("e4m3", torch.float32, (128, 128), {}),
    "FP8 by cut block": ("e4m3", torch.float32, (24, 40), {}),
    "e5m2": ("e5m2", torch.float32, (5, 3), {}),
    "MXFP8": ("e4m3", torch.uint8, (1, 32), {}),
    "MXFP4": ("e2m1", torch.uint8, (1, 32), {}),
    "NVFP4": ("e2m1", torch.float8_e4m3fn, (1, 16), {"factors": 2}),
    "AWQ": ("uint4", torch.float16, (1, 128), {"zeros": "each"}),
    "w4a16": ("uint4", torch.bfloat16, (1, 32), {"zeros": 8}),
    "GPTQ act-order": ("uint4", torch.float16, (1, 128), {"zeros": "each", "groups": "even"}),
    "GPTQ act-order, cut": ("uint4", torch.float16, (1, 64), {"zeros": "each", "groups": "uneven"}),
    "float": ("float", torch.bfloat16, None, {}),
}


def random_weight(form, experts, outputs, inputs, device="cpu"):
    """Every finite code occurs, and the values are about 1 / sqrt(inputs)."""
    kind, scale_type, tile, options = FORMS[form]
    with torch.device(device):
        size = max(inputs, 1) ** -0.5
        if kind == "float":
            values = torch.randn(experts, outputs, inputs, dtype=scale_type) * size
            return PackedWeight(kind, values, inputs)
        table = torch.tensor(CODE_VALUES[kind].astype(np.float32))
        width = inputs if len(table) == 256 else -(-inputs // 2)
        codes = torch.randint(256, (experts, outputs, width), dtype=torch.uint8)
        if top := {"e4m3": 0x7F, "e5m2": 0x7C}.get(kind):
            codes.masked_fill_(codes & top == top, 0)
        shape = (experts, -(-outputs // tile[0]), -(-inputs // tile[1]))
        size /= float(table[table.isfinite()].std())
        scales, zeros, factors, groups = torch.rand(shape) + 0.5, options.get("zeros"), None, None
        if runs := options.get("factors"):
            factors = (torch.rand(experts, 1 if outputs % runs else runs) + 0.5) * size / 100
            scales *= 100
        elif scale_type == torch.uint8:
            scales = (scales * size).log2() + 127.5
        else:
            scales *= size
        if zeros == "each":
            zeros = torch.randint(len(table), shape, dtype=torch.uint8)
        if options.get("groups") == "even":
            groups = (torch.rand(experts, inputs).argsort() // tile[1]).int()
        elif options.get("groups"):
            groups = torch.randint(max(shape[2], 1), (experts, inputs), dtype=torch.int32)
    return PackedWeight(kind, codes, inputs, scales.to(scale_type), tile, zeros, factors, groups)


def moved(weight, device):
    tensors = {name: value for name, value in vars(weight).items() if torch.is_tensor(value)}
    return replace(weight, **{name: value.to(device) for name, value in tensors.items()})


def values_of(weight):
    """[E, N, K] in float64, straight from the definition."""
    weight = moved(weight, "cpu")
    if weight.kind == "float":
        return weight.codes.double()
    e, n, k = np.indices((weight.experts, weight.outputs, weight.inputs))
    codes, table = weight.codes.numpy(), CODE_VALUES[weight.kind].astype(np.float64)
    values = table[codes[e, n, k] if len(table) == 256 else codes[e, n, k // 2] >> k % 2 * 4 & 15]
    column = k // weight.tile[1] if weight.groups is None else weight.groups.numpy()[e, k]
    place = (e, n // weight.tile[0], column)
    values -= weight.zeros.numpy()[place] if torch.is_tensor(weight.zeros) else weight.zeros or 0
    scales = weight.scales.double().numpy()[place]
    values *= 2 ** (scales - 127) if weight.scales.dtype == torch.uint8 else scales
    if weight.factors is not None:
        values *= weight.factors.numpy()[e, n * weight.factors.shape[1] // max(weight.outputs, 1)]
    return torch.from_numpy(values)


def assert_close(actual, expected):
    """Each element is within a few roundings, in the actual type, of a typical result."""
    limit = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}[actual.dtype]
    actual, expected = actual.detach().double(), expected.detach().to(actual.device).double()
    typical = float(expected.square().mean().sqrt()) if expected.numel() else 0
    torch.testing.assert_close(actual, expected, rtol=limit, atol=limit * typical)
