"""The folder format, and `verify`."""

import json
import random
import shutil

import pytest
import torch
import xxhash
from safetensors import safe_open

import shardprep
from support.models import (
    folder_bytes,
    logits_of,
    plain_model,
    read_tensors,
    relative_error,
    save_tokenizer,
    write_checkpoint,
)
from support.processes import TESTS, cli
from support.ranks import ROUTES, outputs_of

RELEASED = TESTS / "released"


@pytest.mark.parametrize("name", ["format-1", "format-1-int8"])
def test_released_shards_still_open(name, ranks, tmp_path):
    """These folders are never regenerated."""
    shardprep.verify(RELEASED / name, source=RELEASED / "source")
    # Widened first, since merge rounds dequantized int8 to the shards' dtype.
    wide = shardprep.split(RELEASED / name, 1, tmp_path / "wide", dtype="float32")
    expected = logits_of(plain_model(shardprep.merge(wide, tmp_path / "merged")))
    error = relative_error(expected, logits_of(plain_model(RELEASED / "source")))
    assert error < 0.02 if "int8" in name else error == 0
    resharded = shardprep.split(RELEASED / name, 2, tmp_path / "resharded")
    for tp, shards in ((3, RELEASED / name), (2, resharded)):
        for route in ROUTES:
            for logits, _ in ranks(tp).run(outputs_of, route, shards, dtype="float32"):
                assert relative_error(logits, expected) < 1e-5


def test_the_folder_follows_its_specification(larger, tmp_path):
    """Recomputes docs/format.md's digests with the safetensors library and nothing of ours."""
    shards = shardprep.split(larger[0], 3, tmp_path, max_part_size="12MB")
    manifest, source = json.loads((shards / "shardprep.json").read_text()), read_tensors(larger[0])
    listed = json.loads((shards / "ds_inference_config.json").read_text())
    assert listed.keys() == {"type", "version", "checkpoints"} and len(listed["checkpoints"]) > 2
    assert {*manifest["files"], "shardprep.json"} == folder_bytes(shards).keys()
    assert manifest["format"] == 3
    for rank in range(3):
        for number, file_name in enumerate(listed["checkpoints"]):
            name = f"rank-0{rank}/{file_name}"
            data, part = (shards / name).read_bytes(), safe_open(shards / name, "pt")
            header, hashes = data[: 8 + int.from_bytes(data[:8], "little")], b""
            for key, (_, shape, cut, in_part, _) in manifest["tensors"].items():
                if in_part != number:
                    continue
                kept = torch.ones(shape, dtype=torch.bool)
                if cut is not None:
                    axis, ranges = manifest["cuts"][cut]["axis"], manifest["cuts"][cut]["ranges"]
                    kept[...] = False
                    for start, stop in ranges[rank]:
                        kept.narrow(axis, start, stop - start)[...] = True
                assert torch.equal(part.get_tensor(f"shard.{key}").flatten(), source[key][kept])
                rows = 2**20 // shape[-1] if len(shape) > 1 else 2**20
                for values, mine in zip(source[key].split(rows), kept.split(rows), strict=True):
                    piece = xxhash.xxh3_64_intdigest(values[mine].numpy().tobytes())
                    hashes += piece.to_bytes(8, "little")
            assert bytes(part.get_tensor(f"shard.hashes.{number:05}")) == hashes
            digest = xxhash.xxh3_128(header + hashes)
            assert manifest["files"][name] == [len(data), digest.hexdigest()] and len(data) <= 12e6
            assert (
                data[-16:] == bytes(part.get_tensor(f"shard.digest.{number:05}")) == digest.digest()
            )


@pytest.mark.parametrize("threads", ["1", "7"])
def test_the_same_bytes_on_any_number_of_threads(threads, larger, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDPREP_THREADS", threads)
    assert folder_bytes(shardprep.split(larger[0], 3, tmp_path)) == folder_bytes(larger[1])


def test_a_flipped_byte_in_any_file_is_found(tiny, tmp_path):
    save_tokenizer(tmp_path / "words")
    options = {"tokenizer": tmp_path / "words", "max_part_size": "500kB"}
    shards, chance = (
        shardprep.split(tiny("opt"), 2, tmp_path / "shards", **options),
        random.Random(0),
    )
    for name, data in folder_bytes(shards).items():
        for at in (0, 9, len(data) - 1, len(data) - 17, *chance.sample(range(len(data)), 8)):
            flipped = data[at] ^ 1 << chance.randrange(8)
            (shards / name).write_bytes(data[:at] + bytes([flipped]) + data[at + 1 :])
            with pytest.raises(shardprep.ShardprepError, match=name):
                shardprep.verify(shards)
        (shards / name).write_bytes(data)
    shardprep.verify(shards)


def test_verify_names_every_bad_file_and_damage_does_not_spread(larger, tmp_path):
    shards = shutil.copytree(larger[1], tmp_path / "shards")
    with (shards / "rank-01/part-00000.safetensors").open("r+b") as file:
        file.seek(20 * 10**6)
        file.write(b"oops")
    with pytest.raises(shardprep.ShardprepError, match="fail their checksum"):
        shardprep.merge(shards, tmp_path / "merged")
    with pytest.raises(shardprep.ShardprepError, match="fail their checksum"):
        shardprep.split(shards, 2, tmp_path / "resharded")
    shutil.rmtree(shards / "rank-02")
    stderr = cli("verify", shards, status=1).stderr
    assert "rank-01/part" in stderr and "rank-02/part" in stderr and "rank-00" not in stderr
    assert "intact" in cli("verify", shards, "--rank", 0).stdout


@pytest.mark.parametrize("options", [{}, {"dtype": "float16"}])
def test_verify_against_the_source(options, tiny, tiny_shards, tmp_path):
    shards, tensors = tiny_shards("llama", 2, **options), read_tensors(tiny("llama"))
    assert "hold the values of" in cli("verify", shards, "--source", tiny("llama")).stdout
    tensors["model.layers.1.mlp.down_proj.weight"][-1, -1] += 0.01
    other = write_checkpoint(tmp_path, tiny("llama"), tensors)
    with pytest.raises(
        shardprep.ShardprepError, match=r"in model.layers.1.mlp.down_proj.weight\. "
    ):
        shardprep.verify(shards, source=other)
    with pytest.raises(shardprep.ShardprepError, match="differ from"):
        shardprep.verify(shards, source=tiny("opt"))


@pytest.mark.parametrize(
    "steps",
    [
        [{"dtype": "bfloat16"}, {"quantize": "int8"}],
        [{"quantize": "int8"}, {}, {"dtype": "float16"}],
        [{"dtype": "bfloat16"}, {"dtype": "float32"}],
    ],
)
def test_verify_retraces_every_step_from_the_source(steps, tiny, tmp_path):
    shards = tiny("llama_tied")
    for index, options in enumerate(steps):
        shards = shardprep.split(shards, 2 + index, tmp_path / str(index), **options)
    shardprep.verify(shards, source=tiny("llama_tied"))
    with pytest.raises(shardprep.ShardprepError, match="differ from"):
        shardprep.verify(shards, source=tiny("llama_tied", seed=1))
