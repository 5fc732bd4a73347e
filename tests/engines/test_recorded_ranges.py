"""A load goes by the ranges in the manifest, whatever rule a release had for cutting."""

import pytest

import shardprep
from shardprep.geometry import axes
from support.models import logits_of, plain_model, relative_error
from support.quantized import quantize
from support.ranks import outputs_of


def lopsided(even, rank, tp):
    middle = even.count // 32 * 8 * even.width
    return (((0, middle),), ((middle, even.size),))[rank]


@pytest.mark.parametrize(
    ("name", "kind"),
    [("llama4_text", None), ("phi3", None), ("llama", "ct w4a16"), ("qwen3_moe", "fp8 block")],
)
def test_shards_that_another_rule_cut(name, kind, ranks, tiny, tmp_path, monkeypatch):
    source, exact = quantize(tiny(name), tmp_path, kind) if kind else (tiny(name),) * 2
    with monkeypatch.context() as patch:
        patch.setattr(axes.Even, "ranges", lopsided)
        axes.cut_of.cache_clear()
        try:
            shards = shardprep.split(source, 2, tmp_path / "shards")
        finally:
            axes.cut_of.cache_clear()
    sizes = [part.stat().st_size for part in sorted(shards.glob("rank-*/*"))]
    assert sizes[1] > 1.3 * sizes[0]
    for logits, _ in ranks(2).run(outputs_of, "load", shards):
        assert relative_error(logits, logits_of(plain_model(exact))) < 1e-5
