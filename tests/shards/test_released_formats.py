"""Shards from format 2 on open, whole, in this release. tests/released is never regenerated."""

import pytest
from safetensors.torch import load_file

import shardprep
from support.models import plain_model, relative_error
from support.processes import TESTS
from support.ranks import load_engine
from support.release_samples import TP, sample_logits

LOGITS = {
    (format, sample): logits
    for format in (2, 3)
    for sample, logits in load_file(TESTS / f"released/format-{format}/logits.safetensors").items()
}


def loaded_logits(shards):
    return sample_logits(load_engine("load", shards, dtype="float32").module)


@pytest.mark.parametrize(("format", "sample"), LOGITS)
def test_gives_the_logits_of_its_day(format, sample, ranks, tmp_path):
    shards = TESTS / f"released/format-{format}" / sample
    shardprep.verify(shards)
    merged = shardprep.merge(shards, tmp_path / "merged", dtype="float32")
    found = [sample_logits(plain_model(merged))]
    facts = shardprep.info(shards)
    if facts["layout"] == "default":
        found += ranks(TP).run(loaded_logits, shards)
    assert facts["format"] == format
    assert max(relative_error(logits, LOGITS[format, sample]) for logits in found) < 1e-5
