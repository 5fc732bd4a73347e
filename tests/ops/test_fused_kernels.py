"""The Triton kernels of fused layers, against plain torch in float32."""

import pytest
import torch

from shardprep.ops import norms as rows
from shardprep.ops.stack import has_fast_path
from support.models import relative_error

GPU = torch.device("cuda")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not (torch.cuda.is_available() and has_fast_path(GPU)), reason="needs a GPU and Triton"
    ),
    pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str),
]


def randn(dtype, *shape):
    return torch.randn(shape, device=GPU, dtype=dtype)


def assert_close(actual, expected):
    assert relative_error(actual.float(), expected) < max(torch.finfo(actual.dtype).eps, 1e-5)


@pytest.mark.parametrize("width", [100, 4096])
def test_norm(width, dtype):
    inputs, norm = randn(dtype, 2, 3, width + 8)[..., 8:], rows.Norm(randn(dtype, width), 0.1, 1.0)
    assert rows.has_triton(GPU)
    assert_close(rows.rms_norm(inputs, norm), rows.plain_rms_norm(inputs, norm))


@pytest.mark.parametrize(("size", "batch_of_angles", "normed"), [(128, 2, True), (24, 1, False)])
def test_rotation(size, batch_of_angles, normed, dtype):
    queries, keys, _ = randn(dtype, 2, 5, 10, size).split([6, 2, 2], 2)
    cos, sin = randn(dtype, 2, batch_of_angles, 5, size)
    norms = tuple(rows.Norm(weight, 0.1, 1.0) for weight in randn(dtype, 2, size) if normed)
    results = rows.rotate(queries, keys, cos, sin, norms or None)
    for result, heads, norm in zip(results, (queries, keys), norms or (None, None), strict=True):
        assert_close(result, rows.plain_rotate(heads.float(), cos, sin, norm))


@pytest.mark.parametrize(
    ("batch", "heads", "group", "length", "key_size", "value_size"),
    [(1, 8, 4, 5120, 128, 128), (70, 4, 1, 200, 192, 24), (2, 1, 48, 512, 256, 256)],
)
def test_attention(batch, heads, group, length, key_size, value_size, dtype):
    from shardprep.ops.triton.attention import attend

    queries = randn(dtype, batch, heads * group, 1, key_size)
    keys, values = (randn(dtype, batch, heads, length, size) for size in (key_size, value_size))
    mask = torch.rand(batch, 1, 1, length, device=GPU) < 0.7
    mask[..., :70] = mask[..., -65:] = False
    expected = torch.nn.functional.scaled_dot_product_attention(
        queries.double(), keys.double(), values.double(), mask, scale=0.2, enable_gqa=True
    )
    keys, values = (states.masked_fill(~mask.mT, torch.nan) for states in (keys, values))
    assert_close(attend(queries, keys, values, mask, 0.2), expected.transpose(1, 2).float())
