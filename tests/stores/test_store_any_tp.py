"""What real ranks fetch from a bucket at another tp, and from a checkpoint that was never split."""

from contextlib import closing
from functools import partial

import pytest
import torch

import shardprep
from support import packers
from support.models import folder_bytes, logits_of, plain_model, relative_error, save_model
from support.proxy import Proxy
from support.quantized import KINDS, quantize
from support.ranks import ROUTES
from support.stores import outputs_through, weights_read

# One layer at the widths of Llama-3.2-1B, Qwen3-30B-A3B (with 8 experts) and Qwen3-1.7B-FP8.
_LAYER = {"hidden_size": 2048, "num_hidden_layers": 1, "vocab_size": 2048}
_WIDTHS = {
    "llama": {"intermediate_size": 8192, "heads": (32, 8, 64)},
    "qwen3_moe": {"moe_intermediate_size": 768, "num_experts": 8, "heads": (32, 4, 128)},
    "qwen3": {"intermediate_size": 6144, "heads": (16, 8, 128)},
}
_FP8 = (
    partial(packers.fp8, tile=(128, 128), suffix=".weight_scale_inv"),
    {"quant_method": "fp8", "weight_block_size": [128, 128]},
)


def fetched_by_each(ranks, s3, route, url, expected, **options):
    with closing(Proxy(s3.port)) as first, closing(Proxy(s3.port)) as second:
        arguments = outputs_through, [first.url, second.url], route, url
        for logits, _ in ranks(2).run(*arguments, generate=False, dtype="float32", **options):
            assert relative_error(logits, expected) < 1e-4
        return [sum(request.sent for request in weights_read(one)) for one in (first, second)]


@pytest.mark.parametrize(
    ("name", "route"), [("llama", "load"), ("qwen3_moe", "checkpoint"), ("qwen3", "load")]
)
def test_a_rank_fetches_what_it_holds(name, route, s3, bucket, ranks, tmp_path, monkeypatch):
    sizes = _LAYER | _WIDTHS[name]
    keys = "num_attention_heads", "num_key_value_heads", "head_dim"
    sizes |= zip(keys, sizes.pop("heads"), strict=True)
    source = exact = save_model(tmp_path / "source", name, torch.bfloat16, **sizes)
    if name == "qwen3":
        monkeypatch.setitem(KINDS, "fp8 128", _FP8)
        source, exact = quantize(source, tmp_path, "fp8 128")
    shardprep.split(source, 8, bucket)
    held = shardprep.plan(source, 2)["options"][0]["rank_bytes"]
    expected = logits_of(plain_model(exact))
    for fetched in fetched_by_each(ranks, s3, route, bucket, expected, tp=2, cache_dir=tmp_path):
        assert held <= fetched <= 1.05 * held


@pytest.mark.parametrize("route", ROUTES)
def test_a_hosts_ranks_fetch_a_checkpoint_once(route, s3, stored, ranks, medium, tmp_path):
    source = medium[0]
    size, expected = sum(map(len, folder_bytes(source).values())), logits_of(plain_model(source))
    arguments = ranks, s3, route, stored(source), expected
    assert size * 0.99 < sum(fetched_by_each(*arguments, cache_dir=tmp_path)) < size * 1.05
    assert sum(fetched_by_each(*arguments, cache_dir=tmp_path)) < size * 0.05
