"""Too many ranks, and too old a transformers."""

import re

import pytest
import transformers
from packaging.version import Version

import shardprep
from shardprep import families
from shardprep.families.table import FIRST_VERSION
from support.models import logits_of, plain_model, read_tensors, relative_error, write_checkpoint
from support.processes import ROOT
from support.ranks import ROUTES, outputs_of

FEW_TOKENS = {"vocab_size": 4}
FEW_CHANNELS = {"o_lora_rank": 2}


@pytest.mark.parametrize(
    ("name", "changes", "what", "largest"),
    [
        ("llama", FEW_TOKENS, "a token of the vocabulary", 4),
        ("deepseek_v4", FEW_CHANNELS, "a channel of the output latent", 4),
        ("laguna", {}, "an attention head", 10),
    ],
)
def test_a_rank_with_nothing_that_it_needs(name, changes, what, largest, tiny, ranks, tmp_path):
    source, message = tiny(name, **changes), f"needs {what}, .* The largest tp is {largest}"
    assert shardprep.plan(source)["largest_tp"] == largest
    with pytest.raises(shardprep.ShardprepError, match=message):
        shardprep.plan(source, largest + 1)
    with pytest.raises(shardprep.ShardprepError, match=message):
        shardprep.split(source, largest + 1, tmp_path)
    if largest == 4:
        expected = logits_of(plain_model(source))
        for logits, _ in ranks(4).run(outputs_of, "load", shardprep.split(source, 4, tmp_path)):
            assert relative_error(logits, expected) < 1e-5


@pytest.mark.parametrize("route", ROUTES)
def test_a_rank_needs_no_channel_of_an_mlp(route, tiny, ranks, tmp_path):
    source = tiny("deepseek_v3", intermediate_size=2, moe_intermediate_size=2)
    plain = plain_model(source)
    plain.set_experts_implementation("eager")
    for logits, _ in ranks(3).run(outputs_of, route, shardprep.split(source, 3, tmp_path)):
        assert relative_error(logits, logits_of(plain)) < 1e-5


@pytest.mark.oldest
def test_a_type_that_only_a_newer_transformers_has(tiny, ranks, tmp_path):
    """An IQuest-Coder is a Llama in all but its name."""
    like, needed = tiny("llama", head_dim=16), FIRST_VERSION["iquestcoder"]
    source = write_checkpoint(tmp_path, like, read_tensors(like), model_type="iquestcoder")
    shards = shardprep.split(source, 2, tmp_path / "shards")
    if Version(transformers.__version__) < Version(needed):
        assert f'"transformers>={needed}"' in ranks(2).refusal(outputs_of, "load", shards)
    else:
        for logits, _ in ranks(2).run(outputs_of, "load", shards):
            assert relative_error(logits, logits_of(plain_model(like))) < 1e-5


def test_the_versions_are_documented():
    text = (ROOT / "docs/models.md").read_text()
    rows = re.findall(r"^\| (5\.\d+) \| (.*) \|$", text, re.MULTILINE)
    assert {n: version for version, row in rows for n in re.findall(r"\w+", row)} == FIRST_VERSION


@pytest.mark.oldest
def test_every_type_that_this_transformers_lacks_has_its_version():
    types = {families.mended({"model_type": name})["model_type"] for name in families.FAMILIES}
    types |= set(families.MULTIMODAL)
    assert types - set(transformers.CONFIG_MAPPING.keys()) <= FIRST_VERSION.keys()
