"""Compiles the Triton kernels, through their own launch code, for GPUs that are not here.

`python -m support.compiling 86 [FORM]` prints JSON: the kernels that each case launched. The
tensors claim to be on that card, while the thread's current GPU is another, as in any new thread.
"""

import json
import sys
from functools import partial
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from shardprep.ops import linear, norms, probe
from shardprep.ops.attention import AttentionSpec, PagedQueries, attend
from shardprep.ops.triton import launch, rounding, tilings
from shardprep.ops.weight import Routing
from support.packed_weights import random_weight

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
# By compute capability: the processors, and the shared memory that one program may have.
CARDS = {80: (108, 166912), 86: (80, 101376), 89: (142, 101376), 100: (148, 232448)}

# The type, the query heads for each head of keys, the sizes of a key and a value, and the tokens.
PAGED = [(BF16, 4, 128, 128, 8), (BF16, 8, 512, 512, 2048), (F32, 4, 256, 256, 2048)]
MASKED = [(BF16, 4, 128), (F32, 64, 256), (F32, 8, 512)]
# The form, the type, experts, outputs and tokens: each tiling, with a form that needs much of it.
PRODUCTS = [
    ("AWQ", BF16, 1, 4096, 1),
    ("GPTQ 8", F16, 1, 4096, 16),
    ("NVFP4", BF16, 1, 28672, 16),
    ("MXFP8", BF16, 1, 4096, 32),
    ("FP8 by block", BF16, 1, 28672, 128),
    ("float", BF16, 32, 1536, 256),
    ("MXFP4", BF16, 128, 1536, 8192),
    ("int8", F32, 1, 4096, 16),
    ("GPTQ act-order", F16, 1, 4096, 512),
]
SHAPES = [(1, n, tokens) for n in (4096, 28672) for tokens in (1, 16, 32, 128, 512)]
SHAPES += [(32, 1536, 8), (32, 1536, 256), (128, 1536, 8192)]


class Machine:
    """Stands for CUDA and Triton's driver. A card's index is its number, and GPU 0 is current."""

    current = card = 0

    def exchange(self, index):
        before, self.current = self.current, self.current if index < 0 else index
        return before

    def get_current_device(self):
        return self.card

    def get_current_stream(self, device=None):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.card, 32)


machine = Machine()


class OnCard(torch.Tensor):
    is_cuda = True

    def get_device(self):
        return machine.card


def empty(*shape, dtype):
    return torch.empty(shape, dtype=dtype).as_subclass(OnCard)


def paged(dtype, group, key, value, tokens):
    tiles, table = empty(8, 4, dtype=torch.int64), empty(8, dtype=torch.int64)
    seen = PagedQueries(tiles, table, 4 if tokens <= 128 else 16)
    keys, values = (empty(2, 32, 2, size, dtype=dtype).transpose(1, 2) for size in (key, value))
    attend(empty(tokens, 2 * group, key, dtype=dtype), keys, values, AttentionSpec(1.0), seen)


def masked(dtype, group, size):
    keys, mask = empty(1, 1, 256, size, dtype=dtype), empty(1, 256, dtype=torch.bool)
    attend(empty(1, group, size, dtype=dtype), keys, keys, AttentionSpec(1.0), mask)


def product(form, dtype, experts, outputs, tokens, rounds=False):
    """Only the tiling depends on the weight's rows, so a few stand for them all."""
    matrices = linear.PackedMatrices(random_weight(form, 1, 128, 4096), rounds)
    matrices._apply(lambda tensor: tensor.as_subclass(OnCard))
    routing = Routing(empty(tokens, dtype=torch.int64), experts) if experts > 1 else None

    def choose(work, *others):
        return tilings.choose(work._replace(outputs=outputs), *others)

    with mock.patch.object(launch, "choose", choose), mock.patch.object(rounding, "scaled_mm"):
        matrices.best_product(empty(tokens, 4096, dtype=dtype), None, routing)


def rows():
    heads, angles = empty(1, 4, 8, 128, dtype=BF16), empty(1, 4, 128, dtype=BF16)
    norm = norms.Norm(empty(128, dtype=BF16), 1e-6, 0.0)
    norms.rotate(heads, heads, angles, angles, (norm, norm))
    norms.rms_norm(empty(4, 8192, dtype=BF16), norm._replace(weight=empty(8192, dtype=BF16)))


def cases(form=None):
    if form:
        yield from (partial(product, form, BF16, *shape) for shape in SHAPES)
        return
    yield from (partial(paged, *case) for case in PAGED)
    yield from (partial(masked, *case) for case in MASKED)
    yield from (partial(product, *case) for case in PRODUCTS)
    yield partial(product, "FP8 by channel", BF16, 1, 4096, 512, True)
    yield partial(rows)


def compile_for(card, form=None):
    def compile_only(kernel, *arguments, grid, warmup, **options):
        needs = run(kernel, *arguments, grid=grid, warmup=True, **options).metadata
        launched.append(
            {
                "kernel": kernel.__name__,
                "shared": needs.shared,
                "tensor memory": getattr(needs, "tmem_size", 0) or 0,
                "gpu": machine.current,
            }
        )

    machine.card, run, found = card, triton.JITFunction.run, {}
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(launch, "_gpu", lambda _: tilings.Gpu(divmod(card, 10), *CARDS[card])),
        mock.patch.object(probe, "has_triton", lambda _: True),
        mock.patch.object(torch.cuda, "_exchange_device", machine.exchange),
        mock.patch.object(torch.cuda, "_maybe_exchange_device", machine.exchange),
    ):
        for case in cases(form):
            launched = found[f"{case.func.__name__}{case.args}"] = []
            case()
    return found


if __name__ == "__main__":
    triton.runtime.driver.set_active(machine)
    print(json.dumps(compile_for(int(sys.argv[1]), *sys.argv[2:])))
