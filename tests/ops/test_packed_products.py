"""The plain path, against the definition of a packed weight and transformers' own experts."""

import copy
from dataclasses import replace
from importlib import import_module

import pytest
import torch
from transformers import AutoConfig

from shardprep.ops import act_order, plain
from shardprep.ops.experts import PackedExperts, PackedLlama4Experts
from shardprep.ops.linear import PackedLinear
from shardprep.ops.weight import joined
from support.packed_weights import FORMS, assert_close, random_weight, values_of

HIDDEN, EXPERTS, TOP_K = 48, 6, 2
CLASSES = {
    "mixtral": "MixtralExperts",
    "gpt_oss": "GptOssExperts",
    "nemotron_h": "NemotronHExperts",
    "llama4_text": "Llama4TextMoe",
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("outputs", "inputs"), [(130, 256), (7, 45), (4, 0), (0, 32)])
def test_a_dense_product_is_that_of_the_values(form, outputs, inputs, monkeypatch):
    monkeypatch.setattr(plain, "PIECE_ON_CPU", 10_000)
    weight, bias = random_weight(form, 1, outputs, inputs), torch.randn(outputs)
    layer = PackedLinear(weight, bias)
    assert torch.equal(values_of(layer.stack.packed), values_of(weight))
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for leading in [(), (2, 3), (0,)]:
            tokens = torch.randn(*leading, inputs).to(dtype)
            result = layer(tokens)
            assert result.dtype == dtype
            assert_close(result, tokens.double() @ values_of(weight)[0].T + bias)


@pytest.mark.parametrize("form", FORMS)
def test_a_cast_changes_no_weight_and_a_move_takes_all(form):
    weight, tokens = random_weight(form, 1, 64, 1024), torch.randn(3, 1024)
    layer = PackedLinear(weight)
    before = layer(tokens)
    assert torch.equal(layer.half().to(torch.bfloat16).float()(tokens), before)
    given = sum(value.nbytes for value in vars(weight).values() if torch.is_tensor(value))
    room = 1.25 if form == "GPTQ act-order, cut" else 1  # its padding, and two small tables
    assert sum(buffer.nbytes for buffer in layer.buffers()) <= given * room
    assert layer.to("meta")(tokens.to("meta")).shape == before.shape


@pytest.mark.parametrize(
    "change",
    [
        {"inputs": 300},
        {"scales": None},
        {"tile": (1, 64)},
        {"tile": (2, 128)},
        {"zeros": torch.zeros(1, 8, 1, dtype=torch.uint8)},
        {"kind": "e2m1"},
        {"factors": torch.ones(1, 3)},
        {"groups": torch.full((1, 256), 2, dtype=torch.int32)},
    ],
)
def test_an_inconsistent_weight_is_refused(change):
    with pytest.raises(ValueError, match="inconsistent"):
        PackedLinear(replace(random_weight("AWQ", 1, 8, 256), **change))


@pytest.mark.parametrize(("tp", "run"), [(1, None), (2, 8), (4, 4), (8, 2)])
def test_act_order_is_sorted_into_runs_with_little_padding(tp, run):
    weight = random_weight("GPTQ act-order", 1, 4, 8192)
    codes, groups = weight.codes[..., : 4096 // tp], weight.groups[:, : 8192 // tp]
    share = replace(weight, codes=codes, groups=groups, inputs=8192 // tp)
    ordered, _ = act_order.sort_inputs(share)
    assert (None if ordered.groups is None else ordered.run) == run
    assert ordered.codes.nbytes <= 1.1 * codes.nbytes
    if run:
        runs = ordered.groups.view(-1, run)
        assert (runs == runs[:, :1]).all()
    tokens = torch.randn(3, share.inputs)
    assert_close(PackedLinear(share)(tokens), tokens.double() @ values_of(share)[0].T)


@pytest.mark.parametrize("form", FORMS)
def test_joined_weights_keep_their_values(form):
    for dimension, shapes in enumerate([[(2, 40), (3, 40)], [(2, 192), (2, 0), (2, 50)]]):
        weights = [random_weight(form, *shape, 256) for shape in shapes]
        whole = joined(weights, dimension)
        if dimension and "act-order" in form:
            assert whole is None
        else:
            whole.check()
            assert torch.equal(values_of(whole), torch.cat([*map(values_of, weights)], dimension))
        other = random_weight("AWQ" if form == "int8" else "int8", *shapes[0], 256)
        assert joined([weights[0], other], dimension) is None


def mixture(model_type, form, inner=40, apart=False):
    """transformers' module holding the values, and the packed weights that they came from."""
    config = AutoConfig.for_model(model_type)
    config.hidden_size, config.num_experts_per_tok = HIDDEN, TOP_K
    config.intermediate_size = config.moe_intermediate_size = inner
    config.num_local_experts = config.n_routed_experts = EXPERTS
    config._experts_implementation = "eager"
    name = model_type.removesuffix("_text")
    code = import_module(f"transformers.models.{name}.modeling_{name}")
    module = getattr(code, CLASSES[model_type])(config).requires_grad_(False)
    for parameter in module.parameters():
        parameter.normal_(std=0.2)
    experts = getattr(module, "experts", module)
    first = experts.up_proj if name == "nemotron_h" else experts.gate_up_proj
    down = random_weight(form, EXPERTS, HIDDEN, inner)
    if apart:
        up = tuple(random_weight(form, EXPERTS, inner, HIDDEN) for _ in range(2))
        values = torch.stack([*map(values_of, up)], 2 if name == "gpt_oss" else 1).flatten(1, 2)
    else:
        up = random_weight(form, EXPERTS, inner if name == "nemotron_h" else 2 * inner, HIDDEN)
        values = values_of(up)
    for parameter, matrices in [(first, values), (experts.down_proj, values_of(down))]:
        parameter.copy_(matrices.mT if name in ("gpt_oss", "llama4") else matrices)
    return module, up, down


def choices(tokens):
    weights, chosen = torch.rand(tokens, EXPERTS).topk(TOP_K)
    return torch.randn(tokens, HIDDEN), chosen, weights


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("model_type", "form", "options"),
    [
        *(("mixtral", form, {}) for form in FORMS),
        ("mixtral", "GPTQ act-order", {"apart": True}),
        ("gpt_oss", "MXFP4", {}),
        ("gpt_oss", "MXFP4", {"inner": 0}),
        ("gpt_oss", "AWQ", {"apart": True}),
        ("nemotron_h", "NVFP4", {}),
    ],
)
def test_experts_give_what_transformers_gives(model_type, form, options, monkeypatch):
    monkeypatch.setattr(plain, "PIECE_ON_CPU", 3900 if form == "int8" else 3000)
    module, up, down = mixture(model_type, form, **options)
    packed = PackedExperts(copy.deepcopy(module), up, down)
    assert all(name.endswith("bias") for name, _ in packed.named_parameters())
    for tokens in (1, 5, 70):
        arguments = choices(tokens)
        assert_close(packed(*arguments), module(*arguments))
    assert packed(*choices(0)).shape == (0, HIDDEN)


@pytest.mark.oldest
@pytest.mark.parametrize("apart", [False, True])
def test_llama_4s_experts_give_what_transformers_gives(apart):
    module, up, down = mixture("llama4_text", "FP8 by channel", apart=apart)
    tokens = torch.randn(2, 9, HIDDEN)
    tokens[0, 3] = 0
    expected = module(tokens)[0]
    module.experts = PackedLlama4Experts(module.experts, up, down, TOP_K)
    assert_close(module(tokens)[0], expected)


def test_gradients_reach_the_inputs_and_the_biases():
    module, up, down = mixture("gpt_oss", "GPTQ act-order, cut")
    tokens, chosen, weights = choices(9)
    found = []
    for experts in (PackedExperts(copy.deepcopy(module), up, down), module):
        leaves = [tokens.requires_grad_(), experts.gate_up_proj_bias.requires_grad_()]
        found.append(torch.autograd.grad(experts(tokens, chosen, weights).square().sum(), leaves))
    for ours, theirs in zip(*found, strict=True):
        assert_close(ours, theirs)


def test_only_the_chosen_experts_are_dequantized(monkeypatch):
    packed, seen, dequantize = PackedExperts(*mixture("mixtral", "AWQ")), set(), plain.dequantize

    def watch(weight, dtype, experts, rows):
        seen.update(experts.tolist())
        return dequantize(weight, dtype, experts, rows)

    monkeypatch.setattr(plain, "dequantize", watch)
    packed(torch.randn(9, HIDDEN), torch.tensor([[4, 1]] * 9), torch.rand(9, TOP_K))
    assert seen == {1, 4}
