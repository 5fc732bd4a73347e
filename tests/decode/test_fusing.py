"""Fused layers compute what the model's own do, on the same memory."""

import pytest
import torch
import transformers
from torch import nn

from shardprep.decode.fusion import ATTENTION_CLASSES, Fusion, find_norms
from shardprep.decode.siblings import join
from shardprep.parallel.model.linear import ShardLinear
from support.models import assert_same_tensors, logits_of, random_model, relative_error
from support.packed_weights import FORMS, random_weight, values_of

pytestmark = pytest.mark.gpu

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WITH_FUSED_ATTENTION = [
    "llama",
    "granite",
    "gemma",
    "gemma2",
    "gemma3_text",
    "ministral",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen2_moe",
    "qwen3",
    "qwen3_moe",
]


def storage_bytes(module):
    tensors = (*module.parameters(), *module.buffers())
    storages = {one.untyped_storage().data_ptr(): one.untyped_storage() for one in tensors}
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize("name", [*WITH_FUSED_ATTENTION, "opt", "olmo2", "gpt_oss"])
def test_a_whole_prompt(name):
    model = random_model(name).to(DEVICE)
    weights = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    expected, size = logits_of(model), storage_bytes(model)
    with Fusion(model).applied():
        assert "forward" in vars(model.get_decoder().layers[0].self_attn.k_proj)
        assert relative_error(logits_of(model), expected) < 1e-5
    assert not any("forward" in vars(module) for module in model.modules())
    assert storage_bytes(model) == size
    assert_same_tensors(model.state_dict(), weights)


@pytest.mark.oldest
def test_attention_functions_are_told_the_same():
    def note(layer, queries, keys, values, mask, **options):
        told.append({key: value for key, value in options.items() if not torch.is_tensor(value)})
        return queries.transpose(1, 2), None

    transformers.AttentionInterface.register("noting", note)
    classes = set()
    for name in WITH_FUSED_ATTENTION:
        model, told = random_model(name), []
        model.config._attn_implementation = "noting"
        model(torch.tensor([[5, 6]]), use_cache=False, extra=1)
        layer = model.model.layers[0].self_attn
        with Fusion(model).applied():
            model(torch.tensor([[5, 6]]), use_cache=False, extra=1)
            assert "forward" in vars(layer)
        assert told[: len(told) // 2] == told[len(told) // 2 :] != [], name
        classes.add(type(layer).__name__)
    assert classes == set(ATTENTION_CLASSES)


class GroupedRMSNorm(nn.Module):
    def __init__(self, groups):
        super().__init__()
        self.weight, self.eps, self.groups = nn.Parameter(torch.ones(8)), 1e-6, groups

    def forward(self, inputs):
        parts = inputs.unflatten(-1, (self.groups, -1))
        return (
            nn.functional.rms_norm(parts, parts.shape[-1:], eps=self.eps).flatten(-2) * self.weight
        )


def test_a_norm_is_judged_by_what_it_computes():
    norms = nn.ModuleList([GroupedRMSNorm(1), GroupedRMSNorm(2)])
    assert list(find_norms(norms)) == [norms[0]]


@pytest.mark.parametrize("form", [form for form in FORMS if "act-order" not in form])
@torch.no_grad()
def test_packed_siblings_of_different_heights(form):
    torch.manual_seed(0)
    weights = [random_weight(form, 1, rows, 256, DEVICE) for rows in (192, 64, 32)]
    layers = [ShardLinear(nn.Linear(256, w.outputs).to(DEVICE), False, None) for w in weights]
    for layer, weight in zip(layers, weights, strict=True):
        layer.pack(weight, torch.float32, round_activations=False)
    siblings, inputs = join(layers), torch.randn(3, 256, device=DEVICE)
    for index, (layer, weight) in enumerate(zip(layers, weights, strict=True)):
        expected = inputs.cpu().double() @ values_of(weight)[0].T + layer.bias.cpu()
        for outputs in (siblings.outputs_of(index, True, inputs), layer(inputs)):
            assert relative_error(outputs.cpu().double(), expected) < 1e-5
    codes = {layer.packed.stack.codes.untyped_storage().data_ptr() for layer in layers}
    assert codes == {siblings._product.stack.codes.data_ptr()}


def test_a_sibling_that_is_given_other_inputs():
    layers = [nn.Linear(4, 2), nn.Linear(4, 3)]
    siblings, (first, second) = join(layers), torch.randn(2, 5, 4)
    assert torch.allclose(siblings.outputs_of(0, True, first), layers[0](first), atol=1e-6)
    assert torch.allclose(siblings.outputs_of(1, True, second), layers[1](second), atol=1e-6)
