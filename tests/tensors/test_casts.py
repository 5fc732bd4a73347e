"""`--dtype` gives torch's bits."""

import numpy as np
import pytest
import torch

import shardprep
from shardprep.base.dtypes import NUMPY
from shardprep.tensors.cast import Cast
from shardprep.tensors.tensor import Tensor
from support.models import assert_same_tensors, read_tensors, same_bits, write_checkpoint

TYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}


class InMemory(Tensor):
    def __init__(self, dtype, values):
        super().__init__(dtype, (1, len(values)), None)
        self._block = values.view(torch.uint8).numpy().view(NUMPY[dtype])[None]

    def blocks(self, first=0):
        yield self._block.copy()


def cast(values, source, target):
    result = Cast(InMemory(source, values), target, "x").whole()
    return torch.from_numpy(result.view(np.uint8)).view(TYPES[target]).flatten()


def candidates(source):
    """Every 16-bit value; for wider types, also the ties and near-ties between them."""
    every = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16)
    if source in ("F16", "BF16"):
        return every.view(TYPES[source])
    exact = torch.cat([every.view(TYPES[half]).float() for half in ("F16", "BF16")])
    halves = every.view(torch.float16).float()
    ties = torch.cat([exact, (halves[1:] + halves[:-1]) / 2]).view(torch.int32)
    noise = torch.randint(-(2**31), 2**31, (10**6,), generator=torch.Generator().manual_seed(0))
    steps = (-1, 0, 1, 0x7FFF, 0x8000, 0x8001)
    bits = torch.cat([*(ties + step for step in steps), noise.to(torch.int32)])
    return bits.view(torch.float32).to(TYPES[source])


@pytest.mark.oldest
@pytest.mark.parametrize("flush_subnormals", [False, True])
@pytest.mark.parametrize(
    ("source", "target"), [(s, t) for s in TYPES for t in ("F16", "BF16", "F32") if s != t]
)
def test_every_value(source, target, flush_subnormals):
    values = candidates(source)
    if flush_subnormals and source == "F64":
        values = values[values.abs() > 1e-37]
    expected = values.to(TYPES[target])
    finite, infinite = expected.isfinite(), values.isinf()
    torch.set_flush_denormal(flush_subnormals)
    try:
        for chosen in (finite, finite | infinite):  # the fast path, then the general one
            assert same_bits(cast(values[chosen], source, target), expected[chosen])
        assert cast(torch.tensor([1, torch.nan], dtype=values.dtype), source, target)[1].isnan()
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize(("value", "dtype"), [(65520.0, "float16"), (-3.4e38, "bfloat16")])
def test_an_overflow_names_the_tensor(value, dtype, tiny, tmp_path):
    tensors = read_tensors(tiny("llama"))
    tensors["model.layers.1.mlp.up_proj.weight"][-1, -1] = value
    source = write_checkpoint(tmp_path / "source", tiny("llama"), tensors)
    with pytest.raises(shardprep.ShardprepError, match=r"layers.1.mlp.up_proj.weight .* too large"):
        shardprep.split(source, 2, tmp_path / "out", dtype=dtype)
    assert not (tmp_path / "out/shardprep.json").exists()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_whole_model(dtype, larger, tmp_path):
    merged = shardprep.merge(
        shardprep.split(larger[0], 2, tmp_path / "out", dtype=dtype), tmp_path / "whole"
    )
    expected = {name: t.to(getattr(torch, dtype)) for name, t in read_tensors(larger[0]).items()}
    assert_same_tensors(read_tensors(merged), expected)
    assert f'"dtype": "{dtype}"' in (merged / "config.json").read_text()


def test_what_transformers_keeps_in_float32_is_not_rounded(tiny_shards):
    stored = read_tensors(tiny_shards("deepseek_v3", 2, dtype="bfloat16") / "rank-00")
    kept = {name.split(".", 4)[-1] for name, t in stored.items() if t.dtype == torch.float32}
    assert kept == {"mlp.gate.weight", "mlp.gate.e_score_correction_bias"}
