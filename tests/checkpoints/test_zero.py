"""ZeRO checkpoints from real DeepSpeed, against its own zero_to_fp32."""

import math
import resource
import shutil
import sys
import zipfile

import pytest
import torch

import shardprep
from shardprep.geometry import cuts
from shardprep.storage.local import file as local_file
from support.models import (
    assert_same_tensors,
    logits_of,
    plain_model,
    read_tensors,
    relative_error,
)
from support.processes import cli, run
from support.ranks import outputs_of
from support.training import checks

pytestmark = pytest.mark.oldest

KINDS = [
    *("zero1", "zero2_bf16", "zero2_fp16_offload", "bf16_optimizer"),
    *("zero3", "zero3_bf16_mixture", "zero3_fp16_offload"),
]


@pytest.mark.parametrize("world", [2, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_the_same_tensors_and_logits(kind, world, runs, ranks, tmp_path):
    checks.assert_recovers(runs(world) / kind)
    checks.assert_splits(runs(world) / kind, ranks(2), tmp_path / "shards")


@pytest.mark.parametrize("kind", ["zero1", "zero3"])
def test_from_any_block_on(kind, runs, monkeypatch):
    monkeypatch.setattr(cuts, "BLOCK_ELEMENTS", 1000)
    checks.assert_recovers(runs(3) / kind)
    saves = checks.find_saves(checks.Folder(runs(3) / kind / "run"))
    for tensor in saves.read().tensors.values():
        later = b"".join(block.tobytes() for block in tensor.blocks(10))
        assert later == tensor.whole()[10 * tensor.step :].tobytes()


def test_a_trainers_checkpoint(runs, ranks, tmp_path):
    run, source = runs(2) / "trainer", "run/checkpoint-2"
    checks.assert_recovers(run, source)
    checks.assert_splits(run, ranks(2), tmp_path / "shards", source)
    result = cli("merge", run / source, "--output", tmp_path / "merged")
    assert "bfloat16" in result.stderr and (tmp_path / "merged/tokenizer.json").exists()
    merged = {checks._bare(name): t for name, t in read_tensors(tmp_path / "merged").items()}
    expected = {name: t.bfloat16() for name, t in checks.expected_of(run).items()}
    del expected["lm_head.weight"]  # tied
    assert_same_tensors(merged, expected)


@pytest.mark.parametrize("kind", ["zero3_bf16_mixture", "zero2_fp16_offload"])
def test_merge_writes_what_from_pretrained_loads(kind, runs, tmp_path):
    run = runs(3) / kind
    merged = shardprep.merge(run / "run", tmp_path / "out", config=run / "base", dtype="float32")
    assert torch.equal(logits_of(plain_model(merged)), checks.expected_logits(run))


def test_a_run_without_zero(runs):
    checks.assert_recovers(runs(2) / "no_zero")


@pytest.mark.parametrize("kind", ["zero1", "zero3"])
def test_the_moments_are_not_read(kind, runs, monkeypatch):
    reads, read_at = [], local_file._LocalCursor.read_at

    def recording(cursor, offset, buffer):
        reads.append((cursor._path, offset, offset + len(buffer)))
        read_at(cursor, offset, buffer)

    monkeypatch.setattr(local_file._LocalCursor, "read_at", recording)
    weights = sum(t.nbytes for t in checks.tensors_in(runs(2) / kind / "run").values())
    optimizers = {path for path, _, _ in reads if "optim" in path.name}
    assert sum(path.stat().st_size for path in optimizers) > 2 * weights
    assert sum(stop - start for path, start, stop in reads if path in optimizers) < 1.1 * weights


@pytest.mark.parametrize("kind", ["zero2_bf16", "zero3"])
def test_torchs_legacy_format(kind, runs, tmp_path):
    copy = checks.copy_of(runs(2) / kind, tmp_path)
    for path in copy.glob("global_step2/*.pt"):
        torch.save(torch.load(path, weights_only=False), path, _use_new_zipfile_serialization=False)
        assert not zipfile.is_zipfile(path)
    assert_same_tensors(checks.tensors_in(copy), checks.expected_of(runs(2) / kind))


@pytest.mark.parametrize(
    ("kind", "source"), [("zero2_peft", "run"), ("trainer_peft", "run/checkpoint-2")]
)
def test_a_peft_run(kind, source, runs, ranks, tmp_path):
    run = runs(2) / kind
    copy = checks.copy_of(run, tmp_path, source)
    message = checks.refusal(copy, run, tmp_path)
    assert "as --adapter" in message
    if "save_pretrained(FOLDER)" in message:
        with pytest.raises(shardprep.ShardprepError, match=r"no adapter_config\.json"):
            shardprep.split(run / "base", 2, tmp_path / "shards", adapter=copy)
        shutil.copy(run / "config/adapter_config.json", copy)
    (copy / "adapter_model.safetensors").unlink(missing_ok=True)
    shards = shardprep.split(run / "base", 2, tmp_path / "shards", adapter=copy, dtype="float32")
    expected = torch.load(run / "expected.pt")
    assert relative_error(logits_of(plain_model(run / "base")), expected) > 0.01
    for logits, _ in ranks(2).run(outputs_of, "load", shards, generate=False):
        assert relative_error(logits, expected) < 1e-5


def test_512_ranks_with_few_files_and_little_memory(tiny, tmp_path):
    """Laid out as the real ones above, since 512 ranks can't be started. Half is frozen."""
    weights, world = read_tensors(tiny("llama")), 512
    runs = {}
    for name, weight in weights.items():
        runs[name] = torch.zeros(world, math.ceil(weight.numel() / world))
        runs[name].view(-1)[: weight.numel()] = weight.flatten()
    frozen, trained = list(weights)[::2], list(weights)[1::2]
    for rank in range(world):
        stem = tmp_path / f"zero_pp_rank_{rank}_mp_rank_00"
        masters = [torch.cat([runs[name][rank] for name in trained])]
        state = {"fp32_flat_groups": masters, "partition_count": world}
        torch.save({"optimizer_state_dict": state}, f"{stem}_optim_states.pt")
        state = {
            "module": {},
            "param_shapes": [{name: weights[name].shape for name in trained}],
            "frozen_param_shapes": {name: weights[name].shape for name in frozen},
            "frozen_param_fragments": {name: runs[name][rank].clone() for name in frozen},
        }
        torch.save(state, f"{stem}_model_states.pt")
    script = """
import atexit, sys
from shardprep import cli
atexit.register(lambda: print("torch" in sys.modules, open("/proc/self/status").read()))
cli.main()
"""
    merge = ["merge", tmp_path, "--config", tiny("llama"), "--output", tmp_path / "out"]
    status = run(
        [sys.executable, "-c", script, *merge],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40)),
    ).stdout
    assert_same_tensors(read_tensors(tmp_path / "out"), weights)
    assert "False Name:" in status and int(status.split("VmHWM:")[1].split()[0]) < 150_000
