"""ZeRO checkpoints that are incomplete, mixed, or of a kind that can't be read."""

import os
import shutil

import pytest
import torch

import shardprep
from support.models import assert_same_tensors, read_tensors
from support.training import checks

pytestmark = pytest.mark.oldest


def step_files(folder, step=2):
    return sorted((folder / f"global_step{step}").iterdir())


def edit(path, change):
    state = torch.load(path, weights_only=False)
    change(state)
    torch.save(state, path)


@pytest.mark.parametrize("kind", ["zero1", "zero2_bf16", "zero3"])
def test_any_missing_file_is_named(kind, runs, tmp_path):
    copy = checks.copy_of(runs(3) / kind, tmp_path)
    for path in step_files(copy):
        path.rename(tmp_path / "away")
        assert f"lacks {path.name}" in checks.refusal(copy, runs(3) / kind, tmp_path)
        (tmp_path / "away").rename(path)


@pytest.mark.parametrize("kind", ["zero1", "zero2_sgd", "bf16_optimizer", "zero3"])
def test_any_file_from_another_step_is_named(kind, runs, tmp_path):
    copy = checks.copy_of(runs(2) / kind, tmp_path)
    for earlier, path in zip(step_files(copy, 1), step_files(copy), strict=True):
        own = path.read_bytes()
        shutil.copy(earlier, path)
        message = checks.refusal(copy, runs(2) / kind, tmp_path)
        assert "not from the same step" in message and path.name in message
        path.write_bytes(own)


def test_stage_3_with_all_its_optimizer_states_from_another_step(runs, tmp_path, capsys):
    run = runs(2) / "zero3"
    copy = checks.copy_of(run, tmp_path)
    for ours, theirs in ((1, 2), (2, 1)):
        for path in run.glob(f"run/global_step{theirs}/*optim_states.pt"):
            shutil.copy(path, copy / f"global_step{ours}")
    assert "not from the same step" in checks.refusal(copy / "global_step1", run, tmp_path)
    shardprep.split(copy, 2, tmp_path / "shards", config=run / "base")
    assert "weights are those of the earlier step" in capsys.readouterr().err


def test_files_of_a_larger_world_left_behind(runs, tmp_path):
    copy = checks.copy_of(runs(3) / "zero3", tmp_path)
    shutil.copytree(runs(2) / "zero3/run", copy, dirs_exist_ok=True)
    message = checks.refusal(copy, runs(2) / "zero3", tmp_path)
    assert "zero_pp_rank_2_mp_rank_00_optim_states.pt" in message and "two saves" in message
    for path in copy.glob("*/zero_pp_rank_2_*"):
        path.unlink()
    assert_same_tensors(checks.tensors_in(copy), checks.expected_of(runs(2) / "zero3"))


@pytest.mark.parametrize("lost", ["*pp_rank_1_*", "*pp_rank_*"])
def test_the_copy_in_the_model_states(lost, runs, tmp_path):
    run = runs(2) / "zero2_bf16"
    source = copy = checks.copy_of(run, tmp_path, "run/global_step2")
    for path in copy.glob(lost):
        path.unlink()
    if lost == "*pp_rank_1_*":
        source = copy / "mp_rank_00_model_states.pt"
        assert f"give {source} itself" in checks.refusal(copy, run, tmp_path)
    merged = shardprep.merge(source, tmp_path / "merged", config=run / "base")
    whole = shardprep.merge(run / "run", tmp_path / "whole", config=run / "base")
    assert_same_tensors(read_tensors(merged), read_tensors(whole))


@pytest.mark.parametrize("kind", ["pipeline", "tensor", "expert"])
def test_model_parallel_runs(kind, runs, tmp_path):
    message = checks.refusal(runs(2) / kind / "run", runs(2) / "zero1", tmp_path)
    assert f"{kind}-parallel training" in message


def test_one_tensor_parallel_ranks_files(runs, tmp_path):
    copy = checks.copy_of(runs(2) / "tensor", tmp_path)
    for path in copy.glob("*/*mp_rank_01*"):
        path.unlink()
    assert "tensor-parallel" in checks.refusal(copy, runs(2) / "zero1", tmp_path)


def test_masters_that_were_left_on_nvme(runs, tmp_path):
    copy = checks.copy_of(runs(2) / "zero3", tmp_path)
    for path in copy.glob("*/*optim_states.pt"):
        edit(path, lambda s: [t.resize_(0) for t in flat_groups(s)])
    assert "NVMe" in checks.refusal(copy, runs(2) / "zero3", tmp_path)


def flat_groups(state):
    return [
        group.requires_grad_(False) for group in state["optimizer_state_dict"]["fp32_flat_groups"]
    ]


def test_frozen_parameters_that_were_left_out(runs, tmp_path):
    copy = checks.copy_of(runs(2) / "zero3", tmp_path)
    for path in copy.glob("*/*model_states.pt"):
        edit(path, lambda s: s.update(frozen_param_shapes=None, frozen_param_fragments=None))
    message = checks.refusal(copy, runs(2) / "zero3", tmp_path)
    assert "layers.0.mlp.up_proj" in message and "exclude_frozen_parameters" in message


def test_damaged_files(runs, tmp_path):
    copy = checks.copy_of(runs(2) / "zero3", tmp_path)
    path = step_files(copy)[-1]
    os.truncate(path, path.stat().st_size // 2)
    assert f"{path.name} is damaged: it is truncated" in checks.refusal(
        copy, runs(2) / "zero3", tmp_path
    )
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in checks.refusal(copy, runs(2) / "zero3", tmp_path)


@pytest.mark.parametrize("protocol", [2, 5])
def test_objects_beside_the_weights_are_not_run(protocol, runs, tmp_path):
    class Command:
        def __reduce__(self):
            return os.system, (f"touch {tmp_path / 'ran'}",)

    copy = checks.copy_of(runs(2) / "zero3", tmp_path)
    loop = ([],)
    loop[0].append(loop)
    objects = [Command(), loop, {frozenset({1})}, bytearray(3), 2**9000, torch.ones(1) * 1j]
    for path in step_files(copy):
        state = torch.load(path, weights_only=False) | {"objects": objects}
        torch.save(state, path, pickle_protocol=protocol)
    assert_same_tensors(checks.tensors_in(copy), checks.expected_of(runs(2) / "zero3"))
    assert not (tmp_path / "ran").exists()
