"""Users are told when a checkpoint quantizes activations, which shardprep does not round."""

import contextlib
import io

import pytest

import shardprep
from shardprep.commands.info import info_text
from support.engine_kinds import SIZES, quantize_for_engines
from support.models import write_checkpoint
from support.quantized import KINDS, quantize
from support.ranks import ROUTES, load_engine

NOTE = "does not round the activations"
W8A8 = {"weights": {"strategy": "channel"}, "input_activations": {"strategy": "token"}}


@pytest.mark.parametrize(
    ("kind", "settings", "is_said"),
    [
        ("modelopt nvfp4", None, True),
        ("modelopt nvfp4", {"quant_algo": "W4A16_NVFP4"}, False),
        ("fp8 block", {}, True),
        ("ct w8a8", {"config_groups": {"group_0": W8A8}}, True),
        ("ct w8a16", {}, False),
        ("gptq", {"activation": {"mode": "w4afp8"}}, True),
        ("gptq", {}, False),
    ],
)
def test_split_and_info(kind, settings, is_said, tiny, tmp_path, capsys):
    source, _ = quantize(tiny("llama"), tmp_path, kind)
    if settings:
        (source / "hf_quant_config.json").unlink(missing_ok=True)
        write_checkpoint(source, source, None, quantization_config=KINDS[kind][1] | settings)
    for dtype in ("bfloat16", None):
        shards = shardprep.split(source, 2, tmp_path / str(dtype), dtype=dtype)
        assert (NOTE in capsys.readouterr().err) == is_said
    assert (NOTE in info_text(shardprep.info(shards))) == is_said


def test_vllm_rounds_them(tiny, tmp_path, capsys):
    source = quantize_for_engines(tiny("llama", **SIZES), tmp_path, "FP8 by block")
    shards = shardprep.split(source, 2, tmp_path / "shards", layout="vllm")
    assert NOTE not in capsys.readouterr().err + info_text(shardprep.info(shards))


def said_on_loading(route, shards):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        load_engine(route, shards)
    return said.getvalue().count(NOTE)


def test_loading_says_it_once(tiny, ranks, tmp_path):
    source, _ = quantize(tiny("llama"), tmp_path, "modelopt nvfp4")
    shards = shardprep.split(source, 2, tmp_path / "shards")
    for route in ROUTES:
        assert list(ranks(2).run(said_on_loading, route, shards)) == [1, 0]
