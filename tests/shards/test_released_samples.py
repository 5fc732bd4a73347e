"""Shards that a release wrote open, whole, in this one. tests/released is never regenerated."""

import shutil

import pytest
from safetensors import deserialize
from safetensors.torch import load_file

import shardprep
from support.models import folder_bytes, relative_error
from support.processes import TESTS
from support.ranks import ROUTES, load_engine
from support.release_samples import TP, VARIANTS, sample_logits

SAMPLES = TESTS / "released/format-1-families"
LOGITS = load_file(SAMPLES / "logits.safetensors")


def shares(shards):
    """Each rank file's tensors, less those that check them."""
    return {
        (path, name): tensor
        for path, data in folder_bytes(shards, "rank-*/*").items()
        for name, tensor in deserialize(data)
        if not name.startswith(("shard.hashes.", "shard.digest."))
    }


def loaded_logits(route, shards):
    return sample_logits(load_engine(route, shards, dtype="float32").module)


@pytest.mark.parametrize("sample", LOGITS)
def test_loads_with_the_logits_of_its_day(sample, ranks):
    for route in ROUTES:
        for logits in ranks(TP).run(loaded_logits, route, SAMPLES / sample):
            assert relative_error(logits, LOGITS[sample]) < 1e-5


@pytest.mark.parametrize("sample", sorted(LOGITS.keys() - VARIANTS.keys()))
def test_the_same_source_still_gives_the_same_shards(sample, tmp_path):
    source = shardprep.merge(SAMPLES / sample, tmp_path / "source")
    assert shares(shardprep.split(source, TP, tmp_path / "new")) == shares(SAMPLES / sample)
    old = shutil.copytree(SAMPLES / sample, tmp_path / "old")
    assert folder_bytes(shardprep.split(source, TP, old)) == folder_bytes(SAMPLES / sample)


@pytest.mark.parametrize("sample", VARIANTS)
def test_int8_and_kernel_shards_still_match_their_source(sample, tmp_path):
    name, options = VARIANTS[sample]
    source = shardprep.merge(SAMPLES / name, tmp_path / "source")
    shardprep.verify(SAMPLES / sample, source=source)
    again = SAMPLES / sample if "quantize" in options else source
    if options.get("format") != "pt":  # whose bytes are torch's
        shards = shardprep.split(again, TP, tmp_path / "new", **options)
        assert shares(shards) == shares(SAMPLES / sample)


def test_an_int8_mixture_whose_experts_were_left_alone_reshards(tmp_path):
    source = shardprep.merge(SAMPLES / "mixtral", tmp_path / "source")
    old = SAMPLES / "mixtral-int8"
    shardprep.verify(shardprep.split(old, 3, tmp_path / "new", dtype="float32"), source=source)
