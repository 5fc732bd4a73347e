"""The maintainers' script, on types with a row and without."""

import importlib

import pytest

from shardprep import families
from support.processes import ROOT


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("check_family")


@pytest.mark.parametrize(
    ("model_type", "is_right", "lines"),
    [
        ("kimi_k2", True, ["0 kinds of tensor have no rule", "right: "]),
        ("diffllama", False, ["no row; with", "no rule: layers.*.self_attn.lambda_q1 [8]"]),
        # Its tensors fit, but `from_pretrained` clears the padding token's embedding.
        ("youtu", False, ["no row; with", "0 kinds of tensor have no rule", "wrong: "]),
    ],
)
def test_one_type(model_type, is_right, lines, script, ranks, capsys):
    assert script.check(model_type, [ranks(2)]) is is_right
    printed = capsys.readouterr().out
    assert all(line in printed for line in lines), printed


def test_coverage(script):
    assert len(set(script.planned_types()) & set(families.SUPPORTED)) >= 95
