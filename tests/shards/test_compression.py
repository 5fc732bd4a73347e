"""`split --compress`: every reader gets the same bits, and a bad piece is refused."""

import json
import os
import random
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
import zstandard
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

import shardprep
from shardprep.base.dtypes import NUMPY
from shardprep.geometry.plan import Entry, Plan
from shardprep.layouts.deepspeed import DEFAULT
from shardprep.shards.compression import HEADER_BYTES, Decompressed, header_of, pieces_in
from shardprep.shards.manifest import seal
from shardprep.shards.parsing import parse_manifest
from shardprep.storage.local.file import LocalFile
from shardprep.write import compressing
from support.comparing import assert_matches, assert_same_shares
from support.disk import flip
from support.models import (
    assert_same_tensors,
    folder_bytes,
    rank_files,
    read_tensors,
    write_checkpoint,
)
from support.processes import cli
from support.quantized import quantize
from support.ranks import ROUTES, outputs_of

PART = "rank-01/part-00000.safetensors"


def size_of(folder):
    return sum(map(len, rank_files(folder).values()))


@pytest.fixture
def shards(tiny_shards, tmp_path):
    whole = tiny_shards("llama", 2, dtype="bfloat16", compress=True)
    return shutil.copytree(whole, tmp_path / "shards")


@pytest.mark.downloads
def test_trained_weights_take_at_most_seven_tenths(tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    source = snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    shards, weights = (
        shardprep.split(source, 3, tmp_path / "s", compress=True),
        read_tensors(source),
    )
    assert size_of(shards) <= 0.70 * sum(tensor.nbytes for tensor in weights.values())
    assert_same_tensors(read_tensors(shardprep.merge(shards, tmp_path / "merged")), weights)


def random_values(chance, dtype, count):
    """Skewed bytes, noise or one value, with NaN, infinities and denormals among them."""
    numbers, width = np.random.default_rng(chance.getrandbits(32)), NUMPY[dtype].itemsize
    data = numbers.integers(0, 256, (count, width), np.uint8)
    for byte in range(width):
        data[:, byte] &= chance.choice([0xFF, 0xFF, 0x87, 0])
    if dtype[0] == "F" or dtype == "BF16":
        with np.errstate(all="ignore"):
            special = np.array([np.nan, np.inf, -np.inf, -0.0]).astype(NUMPY[dtype])
        rows = [*special.view(np.uint8).reshape(4, width), np.eye(width)[0], np.full(width, 255)]
        for place, row in zip(chance.sample(range(count), min(count, 6)), rows, strict=False):
            data[place] = row
    return data.tobytes()


@pytest.mark.oldest
@pytest.mark.parametrize("seed", range(8))
def test_any_types_shapes_and_values_come_back(seed, tmp_path):
    chance = random.Random(seed)
    shapes = [(), (0,), (1,), (5, 0), (77,), (3, 41, 9), (300, 129), (2**10 + 1, 2**10)]
    entries = [Entry(dtype, dtype, chance.choice(shapes), None) for dtype in NUMPY]
    plan = Plan(1, tuple(entries), (range(len(entries)),))
    part = DEFAULT.part_file(plan, 0, 0)
    dtypes = [entries[i].dtype for i in part.offsets for _ in plan.piece_bounds(0, i)[1:]]
    pieces = [
        random_values(chance, dtype, size // width)
        for dtype, (size, width) in zip(dtypes, pieces_in(plan, part), strict=True)
    ]
    ending = chance.randbytes(part.size - part.data_end)
    with (tmp_path / "part").open("wb") as stored:

        def write_at(data, offset):
            os.pwrite(stored.fileno(), data, offset)

        with compressing.compressing(plan, [part], [write_at]) as (made,):
            for data in filter(None, [part.header, *pieces, ending]):
                made.write(data)

    sizes = load_file(tmp_path / "part")["shard.sizes.00000"].view("<u8")
    assert all(n == len(p) or n <= 0.95 * len(p) for n, p in zip(sizes, pieces, strict=True))
    assert sum(sizes) < sum(map(len, pieces)) and made.size == (tmp_path / "part").stat().st_size
    file = Decompressed(LocalFile(tmp_path / "part"), plan, part)
    assert file.read(part.data_end, len(ending)) == ending
    runs = [sorted(chance.sample(range(len(pieces)), 2)) for _ in range(5)]
    for first, stop in [(0, len(pieces)), *runs]:
        start, wanted = len(part.header) + sum(map(len, pieces[:first])), pieces[first:stop]
        assert file.read(start, sum(map(len, wanted))) == b"".join(wanted)


@pytest.mark.parametrize(
    "kind", [None, "fp8 block", "modelopt nvfp4", "ct mxfp4", "awq", "gptq act-order"]
)
def test_each_command_gives_what_ordinary_shards_give(kind, tiny, tmp_path):
    source = tiny("qwen3_moe", dtype=torch.bfloat16, hidden_size=128, moe_intermediate_size=128)
    if kind:
        source = quantize(source, tmp_path / "quantized", kind)[0]
    else:
        tensors = read_tensors(source)
        odd = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e-40, -0.0])
        for tensor in tensors.values():
            tensor.view(-1)[:5] = odd
        source = write_checkpoint(tmp_path / "odd", source, tensors)
    plain = shardprep.split(source, 2, tmp_path / "plain")
    shards = shardprep.split(source, 2, tmp_path / "shards", compress=True)
    assert size_of(shards) < size_of(plain)
    shardprep.verify(shards, source=source)
    merged = [shardprep.merge(one, tmp_path / f"{one.name}-merged") for one in (plain, shards)]
    assert folder_bytes(merged[0]) == folder_bytes(merged[1])
    assert rank_files(shardprep.split(shards, 2, tmp_path / "back")) == rank_files(plain)
    again = shardprep.split(plain, 2, tmp_path / "again", compress=True)
    assert rank_files(again) == rank_files(shards)
    assert rank_files(shardprep.pull(shards, tmp_path / "pulled")) == rank_files(shards)


@pytest.mark.gpu
@pytest.mark.oldest
@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_both_routes_at_any_tp(name, ranks, tiny, tiny_shards):
    own = tiny_shards(name, 2, compress=True, max_part_size="400kB")
    assert_matches(ranks(2), tiny(name), own)
    others = [tiny_shards(name, tp, compress=True) for tp in (1, 3)]
    assert_same_shares(ranks(2), tiny_shards(name, 2), others)


@pytest.mark.gpu
def test_tensors_of_several_blocks_load_cast_and_quantized(ranks, larger, tmp_path):
    shards = shardprep.split(larger[0], 3, tmp_path / "shards", compress=True)
    for number, options in enumerate(({"dtype": "bfloat16"}, {"quantize": "int8"})):
        direct = shardprep.split(larger[0], 2, tmp_path / str(number), **options)
        assert_same_shares(ranks(2), direct, [shards], **options)


def test_threads_and_interruptions_change_no_byte(larger, disk, tmp_path, monkeypatch):
    options = {"compress": True, "max_part_size": "30MB"}
    whole = shardprep.split(larger[0], 3, tmp_path / "whole", **options)
    disk.interrupt(shardprep.split, larger[0], 3, tmp_path / "again", room=70e6, **options)
    monkeypatch.setenv("SHARDPREP_THREADS", "1")
    again = shardprep.split(larger[0], 3, tmp_path / "again", **options)
    assert folder_bytes(again) == folder_bytes(whole)
    assert 0 < disk.written < size_of(whole) - 40e6


def test_the_flag_is_among_the_options_that_need_force(shards, tiny, capsys):
    arguments, before = (tiny("llama"), 2, shards), folder_bytes(shards)
    shardprep.split(*arguments, dtype="bfloat16", compress=True)
    assert "already holds" in capsys.readouterr().err
    with pytest.raises(shardprep.ShardprepError, match="other options"):
        shardprep.split(*arguments, dtype="bfloat16")
    shardprep.split(*arguments, dtype="bfloat16", force=True)
    assert not shardprep.info(shards)["compressed"]
    shardprep.split(*arguments, dtype="bfloat16", compress=True, force=True)
    assert folder_bytes(shards) == before


def test_both_sizes_are_given(tiny, tmp_path):
    said = cli("split", "--model", tiny("llama"), "--tp", 2, "--output", tmp_path, "--compress")
    assert "Compressed, it takes" in said.stdout and "decompressed" in cli("info", tmp_path).stdout
    report, files = shardprep.info(tmp_path), folder_bytes(tmp_path)
    assert report["disk_bytes"] == sum(map(len, files.values())) - len(files["shardprep.json"])
    assert report["disk_bytes"] < report["weight_bytes"] == sum(report["rank_bytes"])


@pytest.mark.parametrize("layout", ["kernel", "vllm", "sglang"])
def test_the_layouts_that_other_programs_read_refuse_it(layout, tiny, tmp_path):
    with pytest.raises(shardprep.ShardprepError, match="can't decompress"):
        shardprep.split(tiny("llama"), 2, tmp_path / "shards", layout=layout, compress=True)
    assert not (tmp_path / "shards").exists()


def test_verify_finds_a_flipped_bit_anywhere(shards):
    size, chance = (shards / PART).stat().st_size, random.Random(0)
    for where in (range(HEADER_BYTES + 40), range(size), range(size - 400, size)):
        for place in chance.sample(where, 25):
            flip(shards / PART, place)
            with pytest.raises(shardprep.ShardprepError, match=PART):
                shardprep.verify(shards, ranks=[1])
            flip(shards / PART, place)
    shardprep.verify(shards)


def replace_first_piece(shards, change):
    """As a writer with a fault would, whose tables and manifest agree with what it wrote."""
    listed = (shards / "shardprep.json").read_bytes()
    plan, tensors = parse_manifest(listed, "").plan, load_file(shards / PART)
    pieces, sizes, hashes, digest = (
        tensors[f"shard.{name}.00000"].copy() for name in ("pieces", "sizes", "hashes", "digest")
    )
    sizes, part = sizes.view("<u8"), DEFAULT.part_file(plan, 1, 0)
    frame = change(pieces[: sizes[0]].tobytes(), pieces_in(plan, part)[0][0])
    data, sizes[0] = frame + pieces[sizes[0] :].tobytes(), len(frame)
    whole = b"".join([header_of(part, len(data)), data, sizes, hashes, digest])
    old, new = (f'"{PART}": [{size},' for size in ((shards / PART).stat().st_size, len(whole)))
    (shards / PART).write_bytes(whole)
    body = listed[: listed.rindex(b'"checksum"')].replace(old.encode(), new.encode())
    (shards / "shardprep.json").write_bytes(seal(body))


def stating(size, frame):
    """One frame's blocks, under a header with another size."""
    blocks = frame[zstandard.frame_header_size(frame) :]
    return frame[:4] + b"\x80\x38" + size.to_bytes(4, "little") + blocks


BOMB = zstandard.compress(bytes(10**8))
LIES = {
    "far longer": lambda frame, size: BOMB,
    "longer than it says": lambda frame, size: stating(size, BOMB),
    "shorter than it says": lambda frame, size: stating(size, zstandard.compress(bytes(size - 2))),
    "of no stated size": lambda frame, size: BOMB[:4] + b"\x00\x38" + stating(size, BOMB)[10:],
    "with a huge window": lambda frame, size: BOMB[:4] + b"\x00\x88" + stating(size, BOMB)[10:],
    "cut short": lambda frame, size: frame[:-1],
    "followed by more": lambda frame, size: frame + zstandard.compress(b"1"),
    "followed by junk": lambda frame, size: frame + b"junk at its end",
    "empty": lambda frame, size: b"",
    "stored longer than it is": lambda frame, size: bytes(size + 1),
}


@pytest.mark.parametrize("lie", LIES)
def test_a_lying_piece_is_refused_even_with_checks_off(lie, shards, ranks, tmp_path):
    replace_first_piece(shards, LIES[lie])
    tracemalloc.start()
    try:
        with pytest.raises(shardprep.ShardprepError, match=f"{PART} is damaged"):
            shardprep.verify(shards)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()
    with pytest.raises(shardprep.ShardprepError, match=r"damaged"):
        shardprep.merge(shards, tmp_path / "merged")
    for route in ROUTES:
        assert f"{PART} is damaged" in ranks(2).refusal(outputs_of, route, shards, verify=False)


def planes_of(frames):
    return zstandard.ZstdDecompressor().stream_reader(frames, read_across_frames=True).read()


def test_a_piece_in_another_frame_with_the_same_values_is_read(shards):
    """So the refusals above are of the lies, and not of how those files were put together."""
    replace_first_piece(shards, lambda old, size: stating(size, zstandard.compress(planes_of(old))))
    shardprep.verify(shards)


def test_a_sound_frame_of_other_values_fails_its_checksum(shards, ranks):
    replace_first_piece(shards, lambda frame, size: zstandard.compress(bytes(size)))
    assert "fails its checksum" in ranks(2).refusal(outputs_of, "load", shards)


def test_the_bytes_are_as_the_format_says(shards, tiny_shards):
    """With zstd and safetensors alone."""
    stored, plain = load_file(shards / PART), tiny_shards("llama", 2, dtype="bfloat16") / PART
    data = plain.read_bytes()
    header = json.loads(data[8 : (start := 8 + int.from_bytes(data[:8], "little"))])
    tensors = [line["data_offsets"] for line in header.values() if line.get("dtype") == "BF16"]
    frames = np.split(
        stored["shard.pieces.00000"], stored["shard.sizes.00000"].view("<i8").cumsum()
    )
    for (first, stop), frame in zip(tensors, frames[:-1], strict=True):
        if len(frame) < stop - first:
            frame = np.frombuffer(planes_of(frame.tobytes()), np.uint8).reshape(2, -1).T
        assert frame.tobytes() == data[start + first : start + stop]
    assert data.endswith(b"".join([stored["shard.hashes.00000"], stored["shard.digest.00000"]]))
