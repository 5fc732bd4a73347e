"""The products at sizes and in types that only a GPU can run, against the plain path."""

import pytest
import torch

from shardprep.ops import plain
from shardprep.ops.linear import PackedLinear, PackedMatrices
from shardprep.ops.probe import has_triton
from shardprep.ops.weight import Routing
from support.packed_weights import FORMS, assert_close, random_weight

GPU = torch.device("cuda")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not (torch.cuda.is_available() and has_triton(GPU)), reason="needs a GPU and Triton"
    ),
]
TYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=GPU, dtype=dtype)


def choices(tokens, experts, top_k):
    """Uneven, and the last expert is never chosen."""
    odds = torch.rand(tokens, experts, device=GPU) * torch.linspace(1, 0, experts, device=GPU)
    return odds.topk(top_k).indices.flatten()


def expected_of(weight, inputs, bias, chosen=None):
    """From the weight as given, not as the stack has sorted it."""
    bias = None if bias is None else bias.float()
    if chosen is None:
        return plain.dense(inputs.float(), weight, bias)
    return plain.routed(inputs.float(), weight, bias, Routing(chosen, weight.experts))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_dense(form, dtype, monkeypatch):
    monkeypatch.setattr("shardprep.ops.triton.launch.PIECE_BYTES", 2**20)
    weight, bias = random_weight(form, 1, 328, 3136, GPU), randn(328, dtype=dtype)
    layer = PackedLinear(weight, bias)
    for tokens in (1, 13, 50, 300) if dtype == torch.bfloat16 else (13, 300):
        inputs = randn(3136, tokens, dtype=dtype).T
        assert_close(layer(inputs), expected_of(weight, inputs, bias))


@pytest.mark.parametrize("form", ["int8", "FP8 by block", "AWQ", "NVFP4", "GPTQ act-order, cut"])
@pytest.mark.parametrize("shape", [(7, 45), (40, 360), (40000, 1024), (4, 0), (0, 32)], ids=str)
def test_other_shapes(form, shape):
    weight = random_weight(form, 1, *shape, GPU)
    for tokens in (3, 50, 100, 300) if shape[0] > 100 else (3, 300):
        inputs = randn(tokens, shape[1])
        assert_close(PackedLinear(weight)(inputs), expected_of(weight, inputs, None))


@pytest.mark.parametrize("dtype", TYPES[::2], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_routed(form, dtype):
    weight, bias = random_weight(form, 12, 200, 1088, GPU), randn(12, 200, dtype=dtype)
    stack = PackedMatrices(weight)
    for tokens, rows in [(1, 1), (7, 21), (60, 60), (400, 400)]:
        inputs, chosen = randn(rows, 1088, dtype=dtype), choices(tokens, 12, 3)
        result = stack.multiply(inputs, bias, Routing(chosen, 12))
        assert_close(result, expected_of(weight, inputs, bias, chosen))


@pytest.mark.parametrize("form", ["MXFP4", "float"])
def test_many_experts_with_many_tokens(form):
    weight = random_weight(form, 128, 1536, 352, GPU)
    inputs, chosen = randn(1000, 352), choices(1000, 128, 8)
    result = PackedMatrices(weight).multiply(inputs, None, Routing(chosen, 128))
    assert_close(result, expected_of(weight, inputs, None, chosen))


@pytest.mark.parametrize("dtype", TYPES[:2], ids=str)
@pytest.mark.parametrize("form", ["FP8 by tensor", "FP8 by channel", "FP8 by block"])
def test_rounded_activations(form, dtype):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper rounds all of these")
    weight, bias = random_weight(form, 1, 384, 2560, GPU), randn(384, dtype=dtype)
    inputs = randn(101, 2560, dtype=dtype) * randn(101, 1, dtype=dtype)
    inputs[7] = 0
    runs = inputs.float().unflatten(1, (weight.scales.shape[2], -1))
    scales = runs.abs().amax(2, keepdim=True).clamp(min=1e-20) / 448
    rounded = ((runs / scales).to(torch.float8_e4m3fn).float() * scales).flatten(1)
    result = PackedLinear(weight, bias, round_activations=True)(inputs)
    errors = [(result - expected_of(weight, x, bias)).norm() for x in (rounded, inputs)]
    assert errors[0] < errors[1] / 4 and errors[1] < 0.04 * result.float().norm()


@pytest.mark.parametrize("path", ["best_product", "plain_product"])
@pytest.mark.parametrize("form", ["MXFP4", "GPTQ act-order, cut"])
@pytest.mark.parametrize(("tokens", "experts"), [(1, 1), (300, 1), (1, 12), (400, 12)])
def test_a_graph_follows_new_inputs_and_choices(path, form, tokens, experts):
    weight, bias = random_weight(form, experts, 200, 1088, GPU), randn(experts, 200).squeeze(0)
    product, inputs = getattr(PackedMatrices(weight), path), randn(tokens, 1088)
    chosen = choices(tokens, experts, 3) if experts > 1 else None

    def step():
        return product(inputs, bias, None if chosen is None else Routing(chosen, experts))

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    inputs.normal_()
    if chosen is not None:
        chosen.copy_(experts - 1 - choices(tokens, experts, 3))
    graph.replay()
    assert_close(result, expected_of(weight, inputs, bias, chosen))


def test_a_layer_moves_to_the_gpu_and_back():
    layer, inputs = PackedLinear(random_weight("GPTQ act-order", 1, 64, 256)), torch.randn(3, 256)
    expected, before = layer(inputs), torch.cuda.memory_allocated()
    assert_close(layer.to(GPU, torch.bfloat16)(inputs.to(GPU)), expected)
    assert torch.equal(layer.cpu()(inputs), expected)
    assert torch.cuda.memory_allocated() <= before
