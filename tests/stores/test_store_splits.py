"""A bucket works wherever a folder does, and gives the same bytes."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import shardprep
from shardprep.write import in_order
from support.hub import LFS
from support.models import folder_bytes, plain_model, rank_files, read_tensors, write_checkpoint
from support.processes import cli


def test_from_store_to_store(s3, stored, bucket, proxy, larger, tmp_path, capsys):
    source, output = stored(larger[0]), f"{bucket}/some shards/ü#1%20"
    assert shardprep.split(source, 3, f"{output}/") == output
    assert s3.files(output) == folder_bytes(larger[1]) and not s3.unfinished(bucket)

    size = (larger[0] / "model.safetensors").stat().st_size
    assert size <= sum(request.sent for request in proxy.requests) < 1.02 * size
    assert [r.path for r in proxy.requests if r.method == "PUT"][-1].endswith("/shardprep.json")
    assert sum(map(len, folder_bytes(tmp_path / "cache").values())) < 100  # only a memo

    proxy.requests.clear()
    shardprep.split(source, 3, output)
    assert "already holds these shards" in capsys.readouterr().err
    assert sum(request.sent + request.size for request in proxy.requests) < 10**6


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"quantize": "int8"}),
        ("gpt2", {"quantize": "int8", "dtype": "bfloat16"}),
        ("qwen3_moe", {"quantize": "fp8", "max_part_size": "200kB"}),
        ("qwen3_moe", {"compress": True, "max_part_size": "400kB"}),
        ("llama", {"layout": "vllm", "dtype": "bfloat16"}),
        ("bloom", {"layout": "kernel", "dtype": "float16"}),
        ("bloom", {"layout": "kernel", "dtype": "float16", "format": "pt"}),
    ],
)
def test_options(name, options, s3, stored, bucket, tiny, tiny_shards, monkeypatch):
    monkeypatch.setattr(in_order, "MOST_AHEAD", 50_000)  # so that codes and scales are far apart
    output = shardprep.split(stored(tiny(name)), 2, f"{bucket}/out", **options)
    assert s3.files(output) == folder_bytes(tiny_shards(name, 2, **options))
    shardprep.verify(output, source=stored(tiny(name)))


def test_into_a_folder_and_into_the_top_of_a_bucket(s3, stored, bucket, medium, tmp_path):
    source, options, expected = medium
    folder = shardprep.split(Path(stored(source)), output=tmp_path / "out", **options)
    assert isinstance(folder, Path) and folder_bytes(folder) == folder_bytes(expected)
    assert s3.files(shardprep.split(source, output=bucket, **options)) == folder_bytes(expected)


def test_one_torch_file(s3, bucket, tiny, tiny_shards, tmp_path):
    folder = write_checkpoint(tmp_path / "bin", tiny("llama"), None)
    torch.save(read_tensors(tiny("llama")), folder / "trained.bin")
    source = s3.upload(folder, f"{bucket}/in")
    s3.put(f"{source}/", b"")  # how a console marks a folder
    shardprep.split(f"{source}/trained.bin", 2, tmp_path / "out")
    assert rank_files(tmp_path / "out") == rank_files(tiny_shards("llama", 2))


def test_plan_reshard_and_merge(s3, stored, bucket, medium, tmp_path):
    source, _, shards = medium
    assert shardprep.plan(stored(source))["options"] == shardprep.plan(source)["options"]
    again = shardprep.split(stored(shards), 3, f"{bucket}/again")
    assert s3.files(again) == folder_bytes(shardprep.split(shards, 3, tmp_path / "again"))
    assert shardprep.merge(again, f"{bucket}/merged") == f"{bucket}/merged"
    merged = shardprep.merge(tmp_path / "again", tmp_path / "merged")
    assert s3.files(f"{bucket}/merged") == folder_bytes(merged)


def test_an_adapter(s3, stored, bucket, tiny, tmp_path):
    import peft

    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights="gaussian")
    model = peft.get_peft_model(plain_model(tiny("llama")), config)
    for name, factor in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(factor)
    model.save_pretrained(tmp_path / "lora")
    lora = s3.upload(tmp_path / "lora", f"{bucket}/lora")
    output = shardprep.split(stored(tiny("llama")), 2, f"{bucket}/out", adapter=lora)
    expected = shardprep.split(tiny("llama"), 2, tmp_path / "out", adapter=tmp_path / "lora")
    assert s3.files(output) == folder_bytes(expected)


def test_verify_names_a_damaged_file(s3, bucket, tiny_shards, tmp_path):
    shards, name = s3.upload(tiny_shards("llama", 2), bucket), "rank-01/part-00000.safetensors"
    data = bytearray((tiny_shards("llama", 2) / name).read_bytes())
    data[len(data) // 2] ^= 1
    s3.put(f"{shards}/{name}", bytes(data))
    with pytest.raises(shardprep.ShardprepError, match=f"{shards}/{name} is damaged"):
        shardprep.verify(shards)
    shardprep.verify(shards, ranks=[0])
    assert not (tmp_path / "cache").exists()


def test_what_is_there_already(s3, bucket, tiny, tiny_shards):
    source = s3.upload(tiny("llama"), f"{bucket}/models/in")
    for output, words in [
        (source, "the source"),
        (f"{bucket}/models", "the source"),
        (f"{source}/config.json", "is a file"),
        (s3.upload(tiny("opt"), f"{bucket}/other"), "no record of writing"),
    ]:
        with pytest.raises(shardprep.ShardprepError, match=words):
            shardprep.split(source, 2, output, force=True)
    output = shardprep.split(source, 3, f"{bucket}/models/i")
    s3.put(f"{output}/notes.txt", b"mine")
    with pytest.raises(shardprep.ShardprepError, match="--force"):
        shardprep.split(source, 2, output)
    shardprep.split(source, 2, output, force=True)
    assert s3.files(output).keys() == {*folder_bytes(tiny_shards("llama", 2)), "notes.txt"}
    shardprep.verify(output, source=source)


def test_a_listing_of_several_pages(s3, bucket, proxy, tiny, tiny_shards, tmp_path):
    source = s3.upload(tiny("llama"), f"{bucket}/in")
    for number in range(1001):  # all before config.json
        s3.put(f"{source}/a-{number}", b"")
    shardprep.split(source, 2, tmp_path / "out")
    assert rank_files(tmp_path / "out") == rank_files(tiny_shards("llama", 2))
    assert any("continuation-token" in request.query for request in proxy.requests)


def test_from_the_hub_with_one_request_for_each_file(s3, hub, bucket, tiny, tmp_path):
    """The Hub's limit is on its own requests; a store's order takes many more ranges."""
    source = tiny("qwen3_moe", num_experts=60, moe_intermediate_size=8)
    hub.publish("org/model", source)
    env = hub.environment(tmp_path / "home")
    cli("split", "--model", "org/model", "--tp", 2, "--output", bucket, env=env)
    parts = {name: data for name, data in s3.files(bucket).items() if "/" in name}
    assert parts == rank_files(shardprep.split(source, 2, tmp_path / "out"))
    weights = [request.on_cdn for request in hub.requests if "safetensors" in request.path]
    assert weights.count(False) == 1 and weights.count(True) > 60


@pytest.mark.parametrize("settings", [{}, LFS], ids=["xet", "lfs"])
def test_push_needs_no_disk(settings, hub, stored, medium, tmp_path):
    env = hub.environment(tmp_path / "home", **settings)
    command = ["push", stored(medium[2]), "org/shards", "--json"]
    assert json.loads(cli(*command, env=env).stdout) == {"url": f"{hub.url}/org/shards"}
    assert hub.shards_in("org/shards") == folder_bytes(medium[2])
    assert not (tmp_path / "cache").exists()
    assert stored(medium[2]).split("/")[2] not in str(hub.card_of("org/shards"))


def test_how_to_load_a_layout_that_needs_a_disk(stored, tiny_shards, tmp_path):
    fused = tiny_shards("bloom", 2, layout="kernel", dtype="float16")
    shards = shutil.copytree(fused, tmp_path / "fused")
    report = shardprep.info(stored(shards))
    assert report["launch"].startswith(f"Copy {stored(shards)} to ./fused.")
    assert "'./fused'" in report["script"]
