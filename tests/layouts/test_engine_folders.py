"""The commands on folders for vLLM and SGLang, whose parts lie at the top and have no digest."""

import json
import re
import shlex
import shutil

import pytest
import yaml

import shardprep
from support.disk import flip
from support.models import assert_same_tensors, folder_bytes, read_tensors
from support.processes import SHARDPREP, TESTS, cli, run

VLLM = {"layout": "vllm", "max_part_size": "300kB"}
FIRST, SECOND = (f"model-tp2-rank-{rank}-part-0.safetensors" for rank in range(2))
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from shardprep.cli import main; main()"


@pytest.fixture
def folder(tiny_shards, tmp_path):
    return shutil.copytree(tiny_shards("llama", 2, **VLLM), tmp_path / "shards")


@pytest.mark.parametrize(
    ("layout", "start", "settings"),
    [
        ("vllm", "vllm serve", {"model-impl": "transformers", "moe-backend": "triton"}),
        (
            "sglang",
            "python -m sglang.launch_server --model-path",
            {"moe-runner-backend": "triton", "disable-shared-experts-fusion": True},
        ),
    ],
)
def test_the_size_is_in_the_name_the_command_and_the_config(
    layout, start, settings, tiny, tmp_path
):
    source = shutil.copytree(tiny("qwen2_moe"), tmp_path / "my model")
    options = ["split", "--model", source, "--tp", 2, "--layout", layout]
    summary = run([SHARDPREP[0], "-c", WITHOUT_TORCH, *options], cwd=tmp_path).stdout
    assert ("SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED" in summary) == (layout == "sglang")
    (line,) = (line for line in summary.splitlines() if start in line)
    name, *rest = shlex.split(line)[len(start.split()) :]
    assert name.endswith(f"model-{layout}-tp2")
    assert rest == ["--config", f"{name}/{layout}.yaml", "--tensor-parallel-size", "2"]
    expected = {"load-format": "sharded_state", "tensor-parallel-size": 2, **settings}
    found = yaml.safe_load((tmp_path / rest[1]).read_text())
    pattern = json.loads(found.pop("model-loader-extra-config"))["pattern"]
    assert found == expected and (tmp_path / name / pattern.format(rank=1, part=0)).is_file()
    assert not [*(tmp_path / name).glob("model-rank-*")]  # what an engine finds without the file


@pytest.mark.parametrize("layout", ["vllm", "sglang"])
def test_a_folder_of_format_2_keeps_the_engines_own_names(layout, tmp_path):
    old = shutil.copytree(TESTS / "released/format-2" / layout, tmp_path / "old")
    shardprep.verify(old)
    assert f"--config {old}/{layout}.yaml --tensor-parallel-size 2" in shardprep.info(old)["script"]
    merged = shardprep.merge(old, tmp_path / "merged")
    shardprep.verify(old, source=merged)
    shardprep.split(merged, 2, old, layout=layout, force=True)
    assert sorted(path.name for path in old.glob("model-*")) == [FIRST, SECOND]


def test_verify_finds_a_flipped_bit_anywhere(folder):
    """In the header, in a weight, and in the zeros after the vocabulary."""
    last = max(folder.glob("model-tp2-rank-1-*"))
    for path, at in ((folder / SECOND, 20), (folder / SECOND, 50_000), (last, -1)):
        flip(path, at)
        with pytest.raises(shardprep.ShardprepError, match=f"{path.name} is damaged"):
            shardprep.verify(folder)
        shardprep.verify(folder, ranks=[0])
        flip(path, at)


def test_verify_finds_swapped_ranks_and_another_models_part(folder, tiny, tmp_path):
    first, second = ((folder / name).read_bytes() for name in (FIRST, SECOND))
    (folder / FIRST).write_bytes(second)
    (folder / SECOND).write_bytes(first)
    with pytest.raises(shardprep.ShardprepError, match=f"(?s){FIRST}.*{SECOND}"):
        shardprep.verify(folder)
    other = shardprep.split(tiny("llama", seed=1), 2, tmp_path / "other", **VLLM)
    with pytest.raises(shardprep.ShardprepError, match="intact, but differ"):
        shardprep.verify(other, source=tiny("llama"))
    (other / FIRST).write_bytes(first)
    with pytest.raises(shardprep.ShardprepError, match=f"{FIRST} is damaged"):
        shardprep.verify(other)


@pytest.mark.parametrize("manifest", ["whole", "damaged", "unfinished"])
def test_no_part_of_an_earlier_split_is_left(manifest, folder, tiny, disk, tmp_path):
    output, small = tmp_path / "output", {"layout": "sglang", "max_part_size": "50kB"}
    if manifest == "unfinished":
        disk.interrupt(shardprep.split, tiny("llama"), 4, output, room=1.5e6, **small)
    else:
        shardprep.split(tiny("llama"), 4, output, **small)
    if manifest == "damaged":
        flip(output / "shardprep.json", 100)
    assert (output / "model-tp4-rank-3-part-2.safetensors").exists()
    shardprep.split(tiny("llama"), 2, output, force=True, **VLLM)
    assert folder_bytes(output, "model-*") == folder_bytes(folder, "model-*")


@pytest.mark.parametrize("name", ["model-tp2-rank-0-part-77", "model-rank-2-part-0"])
def test_a_part_from_elsewhere_is_named_and_not_touched(name, tiny, tmp_path):
    folder = shardprep.split(tiny("llama"), 2, tmp_path, **VLLM)
    stray = shutil.copy(folder / FIRST, folder / f"{name}.safetensors")
    with pytest.raises(shardprep.ShardprepError, match=f"{name}.*vLLM would load it. Remove it"):
        shardprep.verify(folder)
    for force in (False, True):
        with pytest.raises(shardprep.ShardprepError, match=f"holds {name}"):
            shardprep.split(tiny("llama"), 2, folder, force=force, **VLLM)
    stray.unlink()
    shardprep.verify(folder)


def test_an_interrupted_split_resumes(larger, disk, tmp_path):
    arguments, options = (larger[0], 2, tmp_path / "resumed"), {"layout": "vllm"}
    disk.interrupt(shardprep.split, *arguments, **options)
    resumed = shardprep.split(*arguments, **options)
    assert 0 < disk.written < 60e6
    direct = shardprep.split(larger[0], 2, tmp_path / "direct", **options)
    assert folder_bytes(resumed) == folder_bytes(direct)


def test_a_copy_without_its_manifest(folder, tmp_path):
    (folder / "shardprep.json").unlink()
    with pytest.raises(shardprep.ShardprepError, match="It is incomplete"):
        shardprep.verify(folder)
    with pytest.raises(shardprep.ShardprepError, match="per-rank files for vLLM or SGLang"):
        shardprep.split(folder, 2, tmp_path / "output")


def test_loading_says_which_engine_it_is_for(folder, ranks):
    assert "is for vLLM" in ranks(2).refusal(shardprep.load, folder)


def test_push_and_merge_from_the_hub(folder, hub, tiny, tmp_path):
    env = hub.environment(tmp_path / "home")
    cli("push", folder, "org/shards", "--branch", "tp2", env=env)
    assert hub.shards_in("org/shards", "tp2") == folder_bytes(folder)
    metadata, body = hub.card_of("org/shards", "tp2")
    assert "vllm" in metadata["tags"] and "for 2 vLLM ranks" in body
    download, serve = map(shlex.split, re.search("(?s)```sh\n(.*)\n```", body)[1].split("\n"))
    run([SHARDPREP[0], "-m", "huggingface_hub.cli.hf", *download[1:]], env=env, cwd=tmp_path)
    shardprep.verify(tmp_path / serve[2])
    assert (tmp_path / serve[4]).is_file() and serve[-1] == "2"
    cli("merge", "org/shards", "--revision", "tp2", "--output", tmp_path / "merged", env=env)
    assert_same_tensors(read_tensors(tmp_path / "merged"), read_tensors(tiny("llama")))
