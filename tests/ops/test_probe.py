"""Triton is tried once, and then trusted; and its kernels run where there is no GPU."""

import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from shardprep.ops import probe
from shardprep.ops.linear import PackedLinear
from support.packed_weights import random_weight
from support.processes import run

pytest.importorskip("triton", reason="Triton is built only for Linux")


def test_a_machine_that_can_not_build_a_kernel_gets_one_note(capsys):
    failure, gpu = RuntimeError("Failed to find C compiler."), torch.device("cuda", 99)
    with (
        mock.patch.object(torch.cuda, "get_device_capability", return_value=(8, 0)),
        mock.patch.object(torch, "ones"),
        mock.patch("shardprep.ops.triton.norms.rms_norm", side_effect=failure),
    ):
        assert not probe.has_triton(gpu) and not probe.has_triton(gpu)
    assert capsys.readouterr().err.count("It said: Failed to find C compiler.") == 1


def test_after_the_probe_an_exception_is_raised(monkeypatch):
    monkeypatch.setattr(probe, "has_triton", lambda _: True)
    layer = PackedLinear(random_weight("NVFP4", 1, 8, 64))
    broken = mock.patch("shardprep.ops.triton.launch.Launcher", side_effect=KeyError("a bug"))
    with broken, pytest.raises(KeyError, match="a bug"):
        layer(torch.randn(3, 64))


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="they run on the GPU")
def test_the_kernels_in_tritons_interpreter():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--quiet",
        Path(__file__).with_name("test_kernels.py"),
    ]
    summary = run(command, env={"TRITON_INTERPRET": 1}).stdout.splitlines()[-1]
    assert "passed" in summary and "skipped" not in summary
