"""`load` begins reading before the model exists, and must end with the same weights."""

import threading
from unittest import mock

import pytest
import torch

import shardprep
from support.models import assert_same_tensors, plain_model, save_model
from support.ranks import float16_allowed, load_engine


def weights_of(route, folder):
    with float16_allowed():
        return load_engine(route, folder).module.cpu().state_dict()


def reads_before_the_skeleton(folder):
    from shardprep.engines.deepspeed import building
    from shardprep.loader import batches
    from shardprep.loader.copying import MappedFile

    began, read, build, seen = threading.Event(), MappedFile.__call__, building.build_skeleton, []

    def noted_read(*arguments):
        began.set()
        return read(*arguments)

    def late_build(*arguments):
        seen.append(began.wait(10))
        return build(*arguments)

    with (
        mock.patch.object(batches, "BATCH_BYTES", 2**16),
        mock.patch.object(MappedFile, "__call__", noted_read),
        mock.patch.object(building, "build_skeleton", late_build),
    ):
        shardprep.load(folder)
    return seen


def test_reading_does_not_wait_for_the_model(ranks, tiny_shards):
    assert ranks(2).run(reads_before_the_skeleton, tiny_shards("llama", 2)) == [[True]] * 2


def weights_with_spare(folder, spare):
    from shardprep.engines.deepspeed import reader

    with mock.patch.object(reader, "spare_bytes", return_value=spare):
        return weights_of("load", folder)


@pytest.mark.parametrize("spare", [0, 100_000])
@pytest.mark.parametrize("name", ["opt", "mixtral"])
def test_with_room_for_only_some_to_start_early(name, spare, ranks, tiny_shards):
    shards = tiny_shards(name, 2)
    expected = ranks(2).run(weights_of, "checkpoint", shards)
    for ours, theirs in zip(ranks(2).run(weights_with_spare, shards, spare), expected, strict=True):
        assert_same_tensors(ours, theirs)


def test_a_tensor_read_early_is_widened_if_the_model_wants_float32(ranks, tmp_path):
    source = save_model(tmp_path / "source", "t5", torch.float16)
    shards = shardprep.split(source, 1, tmp_path / "shards")
    (weights,) = ranks(1).run(weights_of, "load", shards)
    assert {tensor.dtype for tensor in weights.values()} == {torch.float16, torch.float32}
    assert_same_tensors(weights, plain_model(source, torch.float16).state_dict())
