"""Ways to multiply by int8 weights on a GPU, on the four linears of one OPT-13B rank at tp=4."""

import time
from importlib.util import find_spec

import torch
from torch.nn import functional

from bench.measure import print_table

SHAPES = [(1280, 5120), (5120, 1280), (5120, 5120), (5120, 5120)]
TOKENS = (1, 4, 16, 64, 1024)


def candidates(weight):
    """Label -> a function of the activations."""
    scales = weight.float().abs().amax(1) / 127
    codes, halves = (weight / scales[:, None]).round().to(torch.int8), scales.half()
    found = {
        "float16": lambda x: functional.linear(x, weight),
        "torch: dequantize, then linear": lambda x: functional.linear(x, codes * halves[:, None]),
        "torch: _weight_int8pack_mm": lambda x: torch._weight_int8pack_mm(x, codes, halves),
    }
    if find_spec("torchao"):
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        layer = torch.nn.Linear(*weight.shape[::-1], bias=False, device="cuda", dtype=torch.float16)
        layer.weight.data.copy_(weight)
        quantize_(layer, Int8WeightOnlyConfig())
        found["torchao"] = layer
    if find_spec("bitsandbytes"):
        import bitsandbytes

        state = bitsandbytes.MatmulLtState()
        state.CB, state.SCB, state.has_fp16_weights = codes, scales * 127, False
        found["bitsandbytes (also rounds activations)"] = lambda x: bitsandbytes.matmul(
            x, codes, state=state, threshold=6.0
        )
    return found


@torch.no_grad()
def main(options):
    weights = [0.02 * torch.randn(shape, device="cuda", dtype=torch.float16) for shape in SHAPES]
    layers, rows = [candidates(weight) for weight in weights], []
    for label in layers[0]:
        rows.append([label])
        for tokens in TOKENS:
            inputs = [
                torch.randn(tokens, w.shape[1], device="cuda", dtype=w.dtype) for w in weights
            ]
            for repeats in (3, 10 * options.repeats):
                torch.cuda.synchronize()
                started = time.perf_counter()
                for _ in range(repeats):
                    outputs = [layer[label](x) for layer, x in zip(layers, inputs, strict=True)]
                torch.cuda.synchronize()
            rows[-1].append(f"{1e6 * (time.perf_counter() - started) / repeats:.0f}")
        exact = functional.linear(inputs[0], weights[0]).float()
        rows[-1].append(f"{(outputs[0] - exact).norm() / exact.norm():.4f}")
    header = ["", *(f"{tokens} tokens" for tokens in TOKENS), "error"]
    print_table("Microseconds for the four linears", header, rows)
