"""Damage that a torch file's own CRCs, names and optimizer state reveal."""

import random
import shutil
import struct
import zipfile
import zlib
from contextlib import closing

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardprep
from shardprep.geometry import cuts
from shardprep.storage.local import file as local
from support.models import assert_same_tensors, read_tensors
from support.training import checks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x10
    path.write_bytes(data)


def members(path):
    """The start and size of each storage."""
    data, found = path.read_bytes(), []
    for one in zipfile.ZipFile(path).infolist():
        if "/data/" in one.filename and one.file_size:
            lengths = struct.unpack_from("<HH", data, one.header_offset + 26)
            found.append((one.header_offset + 30 + sum(lengths), one.file_size))
    return found


def as_bin(base, folder, how="plain"):
    tensors = {name: tensor.clone() for name, tensor in read_tensors(base).items()}
    if how == "one storage":
        flat = torch.cat([tensor.flatten() for tensor in tensors.values()])
        views = flat.split([tensor.numel() for tensor in tensors.values()])
        tensors = {n: v.view_as(t) for (n, t), v in zip(tensors.items(), views, strict=True)}
    elif how == "transposed":
        tensors = {name: tensor.t().contiguous().t() for name, tensor in tensors.items()}
    elif how == "strided":
        tensors = {name: torch.stack([t, t], -1)[..., 0] for name, t in tensors.items()}
    folder.mkdir()
    shutil.copy(base / "config.json", folder)
    torch.save(tensors, folder / "pytorch_model.bin")
    return folder / "pytorch_model.bin"


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(cuts, "BLOCK_ELEMENTS", 3000)
    cuts.pieces_of.cache_clear()
    yield
    cuts.pieces_of.cache_clear()


@pytest.fixture
def bytes_read(monkeypatch):
    counts, read_at = [], local._LocalCursor.read_at

    def counting(self, offset, buffer):
        if self._path.suffix in (".bin", ".pt", ".distcp"):
            counts.append(len(buffer))
        read_at(self, offset, buffer)

    monkeypatch.setattr(local._LocalCursor, "read_at", counting)
    return counts


@pytest.mark.parametrize("how", ["plain", "one storage", "transposed", "strided"])
def test_a_flipped_bit_in_a_bin_file(how, tiny, tmp_path, small_blocks):
    path, chance = as_bin(tiny("llama"), tmp_path / "model", how), random.Random(0)
    for _ in range(3):
        start, size = chance.choice(members(path))
        flip(path, at := start + chance.randrange(size))
        with pytest.raises(shardprep.ShardprepError, match=r"pytorch_model\.bin is damaged.*CRC"):
            shardprep.merge(path.parent, tmp_path / "whole")
        flip(path, at)
    whole = shardprep.merge(path.parent, tmp_path / "whole")
    assert_same_tensors(read_tensors(whole), read_tensors(tiny("llama")))


def test_a_flipped_bit_in_the_pickle(tiny, tmp_path):
    """Of a stride, which still describes a tensor inside its storage."""
    path = as_bin(tiny("llama"), tmp_path / "model")
    width = read_tensors(tiny("llama"))["lm_head.weight"].shape[1]
    data = path.read_bytes()
    path.write_bytes(data.replace(b"K%cK\x01\x86" % width, b"K%cK\x00\x86" % width, 1))
    assert path.read_bytes() != data
    with pytest.raises(shardprep.ShardprepError, match="CRC"):
        shardprep.split(path.parent, 2, tmp_path / "shards")


def test_files_saved_without_crcs(tiny, tmp_path):
    expected = read_tensors(tiny("llama"))
    torch.serialization.set_crc32_options(False)
    try:
        path = as_bin(tiny("llama"), tmp_path / "model")
        dcp.save({"model": expected}, checkpoint_id=tmp_path / "dcp")
    finally:
        torch.serialization.set_crc32_options(True)
    assert zipfile.ZipFile(path).testzip()
    for source in (path.parent, tmp_path / "dcp"):
        whole = shardprep.merge(source, tmp_path / f"{source.name}-whole", config=tiny("llama"))
        assert_same_tensors(read_tensors(whole), expected)


@pytest.mark.parametrize("how", ["plain", "one storage"])
def test_nothing_is_read_twice(how, tiny, tmp_path, small_blocks, bytes_read):
    path = as_bin(tiny("llama"), tmp_path / "model", how)
    shardprep.split(path.parent, 2, tmp_path / "shards", max_part_size="100KB")
    assert sum(size for _, size in members(path)) < sum(bytes_read) < 1.02 * path.stat().st_size


@pytest.mark.parametrize("how", ["plain", "one storage"])
def test_damage_in_what_an_interrupted_split_has_done(
    how, tiny, tmp_path, small_blocks, monkeypatch
):
    path = as_bin(tiny("llama"), tmp_path / "model", how)
    start, size = max(members(path), key=lambda member: member[1])
    flip(path, start + 5)
    read_at = local._LocalCursor.read_at

    def failing(self, offset, buffer):
        if self._path == path and offset < start + size // 2 <= offset + len(buffer):
            raise OSError("the disk went away")
        read_at(self, offset, buffer)

    monkeypatch.setenv("SHARDPREP_THREADS", "1")
    with monkeypatch.context() as patch, pytest.raises(shardprep.ShardprepError, match="went away"):
        patch.setattr(local._LocalCursor, "read_at", failing)
        shardprep.split(path.parent, 2, tmp_path / "shards")
    with pytest.raises(shardprep.ShardprepError, match="CRC"):
        shardprep.split(path.parent, 2, tmp_path / "shards")


def test_a_bad_read_is_not_resumed_from(tiny, tmp_path, small_blocks, monkeypatch):
    path = as_bin(tiny("llama"), tmp_path / "model")
    start, _ = max(members(path), key=lambda member: member[1])
    read_at = local._LocalCursor.read_at

    def garbling(self, offset, buffer):
        read_at(self, offset, buffer)
        if self._path == path and offset == start:
            buffer[0] ^= 1

    with monkeypatch.context() as patch, pytest.raises(shardprep.ShardprepError, match="CRC"):
        patch.setattr(local._LocalCursor, "read_at", garbling)
        shardprep.split(path.parent, 2, tmp_path / "shards")
    shardprep.verify(shardprep.split(path.parent, 2, tmp_path / "shards"), source=tiny("llama"))


def test_reads_in_any_order_and_in_several_processes(tmp_path):
    from shardprep.storage import crc

    chance = random.Random(0)
    for _ in range(50):
        data = chance.randbytes(size := chance.randrange(2, 5000))
        (tmp_path / "data").write_bytes(data)
        is_right = chance.random() < 0.5
        saved = zlib.crc32(data) ^ (0 if is_right else 1 << chance.randrange(32))
        files = [local.LocalFile(tmp_path / "data") for _ in range(3)]
        found = [crc.member_at(file, 0, int, size, saved) for file in files]
        for member in found:
            member.is_shared = True
        try:
            for _ in range(chance.randrange(12)):
                start = chance.randrange(size)
                with closing(files[0]._open(0, size)) as cursor:
                    piece = memoryview(data)[start : start + chance.randrange(1, size)]
                    chance.choice(found).saw(start, piece, cursor)
            for other in files[1:]:
                crc.add_runs(files[:1], crc.take_runs([other]))
            crc.check_rest(files[:1])
        except crc.BadCrc:
            assert not is_right
        else:
            assert is_right


@pytest.mark.parametrize("kind", ["zero2_bf16", "zero3"])
def test_a_flipped_bit_in_a_zero_checkpoint(kind, runs, tmp_path):
    """In any storage: it is refused, or was not needed."""
    run, chance = runs(2) / kind, random.Random(0)
    copy, options = checks.copy_of(run, tmp_path, "run/global_step2"), {"config": run / "base"}
    options |= {"dtype": "float32", "force": True}
    expected = read_tensors(shardprep.merge(copy, tmp_path / "right", **options))
    expected, refused = {name: tensor.clone() for name, tensor in expected.items()}, 0
    for path in sorted(copy.iterdir()):
        found = members(path)
        for start, size in chance.sample(found, min(len(found), 8)):
            flip(path, at := start + chance.randrange(size))
            try:
                merged = shardprep.merge(copy, tmp_path / "whole", **options)
            except shardprep.ShardprepError as error:
                refused += path.name in str(error) and "CRC" in str(error)
            else:
                assert_same_tensors(read_tensors(merged), expected)
            flip(path, at)
    assert refused >= 2


@pytest.mark.parametrize("kind", ["optim", "model"])
def test_two_ranks_files_swapped(kind, runs, tmp_path):
    run = runs(2) / "zero3"
    copy = checks.copy_of(run, tmp_path, "run/global_step2")
    first, second = sorted(copy.glob(f"*{kind}_states.pt"))
    first.rename(tmp_path / "away")
    second.rename(first)
    (tmp_path / "away").rename(second)
    assert f"{first.name} is another rank's file" in checks.refusal(copy, run, tmp_path)


def test_a_flipped_bit_in_any_chunk_of_a_distributed_checkpoint(tiny, tmp_path):
    tensors = read_tensors(tiny("llama"))
    dcp.save({"model": tensors}, checkpoint_id=tmp_path / "dcp")
    data = (path := tmp_path / "dcp/__0_0.distcp").read_bytes()
    for tensor in [tensor for name, tensor in tensors.items() if "layers.0" not in name]:
        flip(path, at := data.index(tensor.numpy().tobytes()) + tensor.nbytes - 1)
        with pytest.raises(shardprep.ShardprepError, match=r"__0_0\.distcp is damaged.*CRC"):
            shardprep.merge(path.parent, tmp_path / "whole", config=tiny("llama"))
        flip(path, at)


@pytest.mark.parametrize(("into", "of"), [("run", "earlier"), ("earlier", "run")])
@pytest.mark.parametrize("kind", ["fsdp2", "fsdp2_mixture"])
def test_a_file_of_another_step_that_holds_no_counters(kind, into, of, runs, tmp_path):
    """The vocabulary is odd, so rank 0 has the larger share, and torch gives it no counter."""
    run = runs(2) / kind
    copy = checks.copy_of(run, tmp_path, into)
    shardprep.plan(copy, config=run / "base")
    shutil.copy(run / of / "__0_0.distcp", copy)
    message = checks.refusal(copy, run, tmp_path)
    assert "not from the same step" in message and "__0_0.distcp" in message
