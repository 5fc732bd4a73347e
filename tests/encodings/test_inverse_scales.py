"""GPTQModel's FP8, whose codes are divided by their scales."""

import pytest

import shardprep
from support import packers
from support.models import (
    assert_same_tensors,
    logits_of,
    plain_model,
    read_tensors,
    relative_error,
    write_checkpoint,
)
from support.quantized import quantize
from support.ranks import ROUTES, outputs_of

SETTINGS = {
    **{"quant_method": "fp8", "method": "fp8", "format": "float8_e4m3fn", "bits": 8},
    **{"group_size": -1, "desc_act": False, "weight_scale_semantics": "inverse"},
}
FORMS = {
    "tensor": {"shape": ()},
    "row": {"tile": (1, 0), "shape": (-1,)},
    "block": {"tile": (32, 32)},
}


def made(like, folder, method):
    def packer(weight):
        members, values = packers.fp8(weight, **FORMS[method])
        members[".weight_scale_inv"] = 1 / members.pop(".weight_scale")
        return members, values

    source, exact = quantize(like, folder, "fp8 block", packer=lambda name: packer)
    own = {"weight_scale_method": method}
    own |= {"weight_block_size": [32, 32]} if method == "block" else {}
    return write_checkpoint(source, like, None, quantization_config=SETTINGS | own), exact


@pytest.mark.parametrize("method", FORMS)
def test_decoding_and_loading(method, tiny, ranks, tmp_path):
    source, exact = made(tiny("qwen3_moe" if method == "row" else "llama"), tmp_path, method)
    shards = shardprep.split(source, 2, tmp_path / "shards")
    decoded = read_tensors(shardprep.merge(shards, tmp_path / "floats", dtype="float32"))
    for name, values in read_tensors(exact).items():
        assert relative_error(decoded[name], values) < 1e-6
    back = shardprep.merge(shards, tmp_path / "back")
    assert_same_tensors(read_tensors(back), read_tensors(source))
    expected = logits_of(plain_model(exact))
    for route in ROUTES:
        for logits, _ in ranks(2).run(outputs_of, route, shards):
            assert relative_error(logits, expected) < 1e-5


def test_vllm_would_multiply(tiny, tmp_path):
    source, _ = made(tiny("llama"), tmp_path, "block")
    with pytest.raises(shardprep.ShardprepError, match="not proved for FP8 with inverse scales"):
        shardprep.split(source, 2, tmp_path / "shards", layout="vllm")


def test_shards_whose_manifest_does_not_know(tiny, tmp_path, monkeypatch):
    """As earlier releases wrote them. They still give their source back."""
    source, _ = made(tiny("llama"), tmp_path, "block")
    with monkeypatch.context() as patch:
        patch.setattr("shardprep.encodings.settings.Settings.has_inverse_scales", False)
        shards = shardprep.split(source, 2, tmp_path / "shards")
    with pytest.raises(shardprep.ShardprepError, match="ignored weight_scale_semantics"):
        shardprep.merge(shards, tmp_path / "floats", dtype="float32")
    with pytest.raises(shardprep.ShardprepError, match="ignored weight_scale_semantics"):
        shardprep.split(shards, 3, tmp_path / "again")
    back = shardprep.merge(shards, tmp_path / "back")
    assert_same_tensors(read_tensors(back), read_tensors(source))
