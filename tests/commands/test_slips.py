"""Slips of the hand on the command line are named as such."""

import json

import click
import pytest
from click.testing import CliRunner

from shardprep import ShardprepError
from shardprep.cli import commands
from support.hub import error_of
from support.processes import cli

SINGLE = [
    (name, option.opts[0])
    for name, command in commands.commands.items()
    for option in command.params
    if isinstance(option, click.Option) and not (option.is_flag or option.multiple)
]


def test_no_option_drops_one_of_two_values():
    assert {("split", "--tp"), ("serve", "--port")} < {*SINGLE}
    for name, option in SINGLE:
        with pytest.raises(ShardprepError, match=f"{option} takes one value, .* given 1 and 3"):
            CliRunner().invoke(commands, [name, option, "1", f"{option}=3"], catch_exceptions=False)


def test_two_sizes_write_nothing_and_one_size_twice_is_taken(tiny, tmp_path):
    split = ["split", "--model", tiny("llama"), "--json", "--json", "--tp", 1, "--tp"]
    assert "--tp takes one value" in cli(*split, 3, status=2, cwd=tmp_path).stdout
    assert not [*tmp_path.iterdir()]
    assert json.loads(cli(*split, 1, cwd=tmp_path).stdout)["tp"] == 1


@pytest.mark.parametrize("offline", [0, 1])
def test_a_mistyped_folder_is_named_before_the_hub(offline, hub, tmp_path, monkeypatch):
    (tmp_path / "models/llama-tp2").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    typed = {
        "name": "models/lama-tp2",
        "parent": "modles/llama-tp2",
        "far": "models/x",
        "id": "a/b",
    }
    commands = {case: ["info", address] for case, address in typed.items()}
    results = hub.run_all(commands, tmp_path / "homes", status=1, HF_HUB_OFFLINE=offline)
    for case, result in results.items():
        said = error_of(result)
        assert said.startswith(f"Error: {tmp_path / typed[case]} does not exist.") == (case != "id")
        assert ("Did you mean models/llama-tp2?" in said) == (case in ("name", "parent"))
