"""`serve` and `generate` fork their ranks, which the clients of remote stores must survive."""

import shutil

import pytest

import shardprep
from support.models import plain_model
from support.processes import cli
from support.serving import Server, byte_tokenizer

PROMPT, COUNT = "Once upon", 8


@pytest.fixture(scope="module")
def case(tiny, tmp_path_factory):
    """Shards, and plain transformers' answer."""
    source = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("remote") / "source")
    (tokenizer := byte_tokenizer()).save_pretrained(source)
    ids = tokenizer(PROMPT, return_tensors="pt")["input_ids"]
    tokens = plain_model(source).generate(ids, max_new_tokens=COUNT)[0, ids.shape[1] :]
    text = tokenizer.decode(tokens, skip_special_tokens=True)
    assert text
    return shardprep.split(source, 2, source.with_name("with-tokenizer")), text


def served(address, *options, env=None):
    with Server(address, *options, env=env) as server, server.ready().client() as client:
        request = {"model": "model", "prompt": PROMPT, "max_tokens": COUNT, "temperature": 0}
        return client.completions.create(**request).choices[0].text


@pytest.mark.filterwarnings("ignore:deprecated$")
def test_serving_a_branch_on_the_hub(case, hub, tmp_path):
    hub.publish("org/shards", case[0], branch="tp2")
    assert served("org/shards", "--revision", "tp2", env=hub.environment(tmp_path)) == case[1]


@pytest.mark.filterwarnings("ignore:deprecated$")
def test_serving_from_a_bucket(case, stored):
    assert served(stored(case[0])) == case[1]


@pytest.mark.filterwarnings("ignore:deprecated$")
def test_serving_a_checkpoint_that_was_never_split(case, stored):
    assert served(stored(case[0].with_name("source")), "--tp", 2) == case[1]


def test_generating_from_a_bucket(case, stored):
    options = "--prompt", PROMPT, "--raw", "--max-new-tokens", COUNT
    assert cli("generate", stored(case[0]), *options).stdout == f"{case[1]}\n"
