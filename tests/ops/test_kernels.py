"""Each Triton kernel against plain torch: on a GPU, or else in Triton's interpreter.

The interpreter has no bfloat16, and must be chosen before Triton is imported. test_probe.py starts
it on this file.
"""

import os

import pytest
import torch

from shardprep.ops import norms, plain, probe
from shardprep.ops.attention import AttentionSpec, PagedQueries, attend, plain_attend
from shardprep.ops.linear import PackedMatrices
from shardprep.ops.weight import Routing
from support import packed_weights, ptx
from support.packed_weights import FORMS, random_weight, values_of

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
TYPES = [torch.float16, torch.float32] + [torch.bfloat16] * (not INTERPRETED)
in_each_type = pytest.mark.parametrize("dtype", TYPES, ids=str)
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not (INTERPRETED or (torch.cuda.is_available() and probe.has_triton(DEVICE))),
        reason="needs a GPU; test_probe.py runs these in the interpreter",
    ),
]


@pytest.fixture(autouse=True)
def with_triton(monkeypatch):
    torch.manual_seed(0)
    if INTERPRETED:
        from triton.runtime.interpreter import InterpreterBuilder

        from shardprep.ops.triton import launch, tilings

        monkeypatch.setattr(probe, "has_triton", lambda _: True)
        monkeypatch.setattr(launch, "_gpu", lambda _: tilings.Gpu((8, 6), 80, 101376))
        monkeypatch.setattr(InterpreterBuilder, "create_inline_asm", ptx.inline_asm)
    with torch.no_grad():
        yield


def randn(dtype, *shape):
    return torch.randn(shape, device=DEVICE).to(dtype)


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    error = (actual.float() - expected).norm() / expected.norm()
    assert error < max(torch.finfo(actual.dtype).eps, 1e-5)


@in_each_type
@pytest.mark.parametrize("width", [100, 4096])
def test_norm(width, dtype):
    inputs, norm = randn(dtype, 2, 3, width + 8)[..., 8:], norms.Norm(randn(dtype, width), 0.1, 1.0)
    assert_close(norms.rms_norm(inputs, norm), norms.plain_rms_norm(inputs, norm))


@in_each_type
@pytest.mark.parametrize(("size", "batch_of_angles", "normed"), [(128, 2, True), (24, 1, False)])
def test_rotation(size, batch_of_angles, normed, dtype):
    queries, keys, _ = randn(dtype, 2, 3, 6, size).split([3, 1, 2], 2)
    cos, sin = randn(dtype, 2, batch_of_angles, 3, size)
    both = tuple(norms.Norm(weight, 0.1, 1.0) for weight in randn(dtype, 2, size) if normed)
    results = norms.rotate(queries, keys, cos, sin, both or None)
    for result, heads, norm in zip(results, (queries, keys), both or (None, None), strict=True):
        assert_close(result, norms.plain_rotate(heads.float(), cos, sin, norm))


@in_each_type
@pytest.mark.parametrize(
    ("batch", "heads", "group", "length", "key_size", "value_size"),
    [(2, 2, 3, 200, 192, 24), (1, 1, 24, 256, 256, 256)]
    + [(1, 8, 4, 5120, 128, 128), (70, 4, 1, 200, 192, 24), (2, 1, 48, 512, 512, 512)]
    * (not INTERPRETED),
)
def test_attention_by_a_mask(batch, heads, group, length, key_size, value_size, dtype):
    queries = randn(dtype, batch, heads * group, key_size)
    keys, values = (randn(dtype, batch, heads, length, size) for size in (key_size, value_size))
    mask = torch.rand(batch, length, device=DEVICE) < 0.7
    mask[:, :70] = mask[:, -65:] = False
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(queries[:, :, None].double(), keys.double(), values.double(), mask[:, None, None]),
        scale=0.2,
        enable_gqa=True,
    )[:, :, 0]
    assert_close(plain_attend(queries, keys, values, AttentionSpec(0.2), mask), expected)
    keys, values = (x.masked_fill(~mask[:, None, :, None], torch.nan) for x in (keys, values))
    assert_close(attend(queries, keys, values, AttentionSpec(0.2), mask), expected)


@pytest.mark.parametrize(
    ("dtype", "heads", "key_heads", "key", "value", "window", "cap", "sinks"),
    [
        (torch.float16, 7, 1, 64, 64, 40, 0.0, True),
        (torch.float32, 2, 2, 24, 8, 0, 1.5, False),
        *[(torch.bfloat16, 8, 2, 128, 128, 0, 0.0, False)] * (not INTERPRETED),
        *[(torch.float32, 8, 2, 256, 256, 0, 0.0, False)] * (not INTERPRETED),
    ],
)
@pytest.mark.parametrize(
    ("steps", "size", "tile_length"),
    [([(700, 1)], 1, 4), ([(0, 1), (95, 1), (30, 7)], 12, 4), ([(64, 1), (35, 19)], 24, 16)]
    + [([(64, 1), (5, 150)], 192, 16)] * (not INTERPRETED),
)
def test_attention_over_pages(
    steps, size, tile_length, dtype, heads, key_heads, key, value, window, cap, sinks
):
    from shardprep.decode.paged import PAGE, TokenSpan, lay_out

    pages = iter(torch.randperm(40).tolist())
    spans = [
        TokenSpan([0] * count, start, [next(pages) for _ in range(0, start + count, PAGE)], 0)
        for start, count in steps
    ]

    def seen(length):
        *_, tiles, table = (
            torch.tensor(x, device=DEVICE) for x in lay_out(spans, size, length, 40)
        )
        return PagedQueries(tiles.view(-1, 4), table, length)

    spec = AttentionSpec(key**-0.5, window, cap, randn(torch.float32, heads) if sinks else None)
    keys, values = (randn(dtype, 41, PAGE, key_heads, n).transpose(1, 2) for n in (key, value))
    arguments = randn(dtype, size, heads + 3, key)[:, :heads], keys, values, spec
    actual, expected = attend(*arguments, seen(tile_length)), plain_attend(*arguments, seen(PAGE))
    real, tolerance = sum(count for _, count in steps), max(2 * torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(actual[:real], expected[:real], atol=tolerance, rtol=tolerance)
    assert actual.isfinite().all()


@pytest.mark.parametrize("form", FORMS)
def test_a_dense_product(form):
    """Decoded in registers, and then written out."""
    weight, bias = random_weight(form, 1, 24, 832, DEVICE), randn(torch.float16, 24)
    for tokens in (3, 130):
        inputs = randn(torch.float16, tokens, 832)
        expected = inputs.cpu().double() @ values_of(weight)[0].T + bias.cpu()
        packed_weights.assert_close(PackedMatrices(weight).multiply(inputs, bias, None), expected)


@pytest.mark.parametrize("form", ["float", "NVFP4", "GPTQ act-order, cut"])
@pytest.mark.parametrize(("tokens", "dtype"), [(1, torch.float32), (10, torch.float16)])
def test_a_routed_product(form, tokens, dtype):
    weight, bias = random_weight(form, 4, 24, 128, DEVICE), randn(dtype, 4, 24)
    inputs, chosen = randn(dtype, tokens, 128), torch.randint(3, [2 * tokens], device=DEVICE)
    result = PackedMatrices(weight).multiply(inputs, bias, Routing(chosen, 4))
    expected = plain.routed(inputs.float(), weight, bias.float(), Routing(chosen, 4))
    packed_weights.assert_close(result, expected)


@pytest.mark.parametrize(
    ("pairs", "experts", "size"),
    [(15, 7, 8), (2700, 4, 128)] + [(9000, 384, 64)] * (not INTERPRETED),
)
def test_sorting_into_blocks(pairs, experts, size):
    from shardprep.ops.triton.sorting import sort_into_blocks

    uneven = torch.rand(pairs, device=DEVICE).square() * (experts - 1)  # and never the last
    routing = Routing(uneven.long(), experts)
    found, expected = sort_into_blocks(routing, size), plain.sort_into_blocks(routing, size)
    used = expected.experts >= 0
    assert found.experts.tolist() == expected.experts.tolist()
    assert found.pairs[used].tolist() == expected.pairs[used].tolist()
