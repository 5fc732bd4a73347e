"""What the first release, taken from git, makes of the folders that this one writes."""

import json
import subprocess
import sys

import pytest

import shardprep
from support.processes import TESTS
from support.quantized import quantize

RELEASE = "9818d4f"
_VERIFY = """
import json, sys
sys.path.insert(0, sys.argv[1])
import shardprep
assert shardprep.__file__.startswith(sys.argv[1])
def outcome(folder):
    try:
        shardprep.verify(folder)
    except shardprep.ShardprepError as error:
        return str(error)
print(json.dumps([outcome(folder) for folder in sys.argv[2:]]))
"""


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    """For each folder: None if that release verifies it, or else its message."""
    code = tmp_path_factory.mktemp("release")
    archive = subprocess.run(
        ["git", "archive", RELEASE, "src"], cwd=TESTS.parent, capture_output=True
    )
    if archive.returncode:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "-x"], cwd=code, input=archive.stdout, check=True)

    def verify(folders):
        command = [sys.executable, "-c", _VERIFY, code / "src", *folders]
        return json.loads(subprocess.check_output(command).splitlines()[-1])

    return verify


def test_it_reads_what_format_1_can_hold(refusals, tiny_shards):
    folders = [
        tiny_shards("llama", 2),
        tiny_shards("mixtral", 2, dtype="bfloat16"),
        tiny_shards("llama", 2, quantize="int8"),
        tiny_shards("gptj", 2, layout="kernel", dtype="float16"),
    ]
    assert refusals(folders) == [None] * len(folders)


def test_it_asks_for_an_upgrade_for_the_rest(refusals, tiny, tiny_shards, tmp_path):
    folders = [
        tiny_shards("llama", 2, quantize="fp8"),
        tiny_shards("mixtral", 2, quantize="int8"),
        tiny_shards("qwen3_next", 2),
    ]
    for kind in ("fp8 block", "gptq act-order", "modelopt nvfp4"):
        source, _ = quantize(tiny("qwen3_moe"), tmp_path / kind, kind)
        folders.append(shardprep.split(source, 2, tmp_path / kind / "shards"))
    for message in refusals(folders):
        assert "format 2" in message and "upgrade" in message.lower()
