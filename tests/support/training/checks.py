"""Compares what shardprep reads from a run with what the format's own tool recovered."""

import shutil

import pytest
import torch

import shardprep
from shardprep.checkpoints.training import find_saves
from shardprep.families.names import Aliases
from shardprep.storage.local.folder import Folder
from support.models import assert_same_tensors, logits_of, plain_model, relative_error
from support.ranks import outputs_of

_bare = Aliases()


def expected_of(run):
    return {_bare(name): t.float() for name, t in torch.load(run / "expected.pt").items()}


def tensors_in(folder):
    tensors = find_saves(Folder(folder)).read().tensors
    return {_bare(n): torch.from_numpy(t.whole().astype("float32")) for n, t in tensors.items()}


def expected_logits(run):
    model, expected = plain_model(run / "base"), expected_of(run)
    untrained = logits_of(model)
    model.load_state_dict({name: expected[_bare(name)] for name in model.state_dict()})
    logits = logits_of(model)
    assert relative_error(untrained, logits) > 0.01
    return logits


def assert_recovers(run, source="run"):
    assert_same_tensors(tensors_in(run / source), expected_of(run))


def assert_splits(run, launch, output, source="run"):
    options = {"config": run / "base"}
    shards = shardprep.split(run / source, 2, output, dtype="float32", **options)
    expected = expected_logits(run)
    for logits, _ in launch.run(outputs_of, "load", shards, generate=False):
        assert relative_error(logits, expected) < 1e-5
    shardprep.verify(shards, source=run / source, **options)


def copy_of(run, tmp_path, source="run"):
    return shutil.copytree(run / source, tmp_path / "copy")


def refusal(source, run, tmp_path):
    """`plan` and `split` must give the same one, and write nothing."""
    with pytest.raises(shardprep.ShardprepError) as planning:
        shardprep.plan(source, config=run / "base")
    with pytest.raises(shardprep.ShardprepError) as splitting:
        shardprep.split(source, 2, tmp_path / "refused", config=run / "base")
    assert str(planning.value) == str(splitting.value) and not (tmp_path / "refused").exists()
    return str(splitting.value)
