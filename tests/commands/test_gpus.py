"""`plan` finds this machine's GPUs, or says why it can't."""

import json
import os

import pytest

import shardprep

CARDS = "0, GPU-aa, 81559\n1, GPU-bb, 81559\n"
MIG = """GPU 0: NVIDIA H100 80GB HBM3 (UUID: GPU-aa)
  MIG 3g.40gb     Device  0: (UUID: MIG-a1)
  MIG 1g.10gb+me  Device  1: (UUID: MIG-a2)
GPU 1: NVIDIA H100 80GB HBM3 (UUID: GPU-bb)
"""
AMD_CARD = {"VRAM Total Memory (B)": "206141652992", "VRAM Total Used Memory (B)": "297771008"}
AMD = json.dumps({f"card{index}": AMD_CARD for index in range(4)})
NO_DRIVER = "Failed to initialize NVML: Driver/library version mismatch\n"


@pytest.fixture
def plan_on(tiny, tmp_path, monkeypatch):
    def plan(tool, answer, listing="", variables=None, **options):
        script = f"if [ $1 = -L ]; then echo '{listing}'; else echo '{answer}'; fi"
        (tmp_path / tool).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / tool).chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        for name in [name for name in os.environ if name.endswith("_VISIBLE_DEVICES")]:
            monkeypatch.delenv(name)
        for name, value in (variables or {}).items():
            monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", value)
        report = shardprep.plan(tiny("llama"), **options)
        return report["gpus"], report["gpu_bytes"]

    return plan


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        (("nvidia-smi", CARDS, MIG, {"CUDA": "MIG-a1"}), (1, 40 * 10**9)),
        (("nvidia-smi", CARDS, MIG, {"CUDA": "MIG-a1,MIG-a2"}), (2, 10 * 10**9)),
        (("nvidia-smi", CARDS, MIG, {"CUDA": "1"}), (1, 81559 * 2**20)),
        (("nvidia-smi", "0, GPU-aa, [Insufficient Permissions]", MIG), (2, 10 * 10**9)),
        (("rocm-smi", AMD), (4, 206141652992)),
        (("rocm-smi", AMD, "", {"ROCR": "1,2,3", "HIP": "0,2"}), (2, 206141652992)),
    ],
)
def test_found(machine, expected, plan_on):
    assert plan_on(*machine) == expected


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        (("nvidia-smi", "0, GPU-aa, [N/A]"), "does not give the GPUs' memory"),
        (("nvidia-smi", NO_DRIVER), "version mismatch"),
        (("nvidia-smi", CARDS, "", {"CUDA": "MIG-gone"}), "CUDA_VISIBLE_DEVICES names none"),
        (("rocm-smi", "ERROR:root:Driver not initialized"), "Driver not initialized"),
    ],
)
def test_the_reason_why_not(machine, reason, plan_on, capsys):
    assert plan_on(*machine) == (None, None) and reason in capsys.readouterr().err
    with pytest.raises(shardprep.ShardprepError, match=f"{reason}.*--gpu-memory"):
        plan_on(*machine, gpus=1)
    assert plan_on(*machine, gpus=1, gpu_memory="9GB") == (1, 9 * 10**9)


def test_gpus_of_unknown_size_are_still_counted(plan_on):
    assert plan_on("nvidia-smi", "0, GPU-aa, [N/A]", gpu_memory="120GB") == (1, 120 * 10**9)
