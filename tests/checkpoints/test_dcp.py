"""torch's distributed checkpoints, against its own dcp_to_torch_save."""

import os
import pickle
import random
import re
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem, planner
from torch.distributed.checkpoint import metadata as types

import shardprep
from shardprep.checkpoints.training.dcp import metadata
from shardprep.geometry import cuts
from shardprep.storage.local.file import LocalFile
from support.models import assert_same_tensors, logits_of, plain_model
from support.training import checks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.mark.parametrize("world", [2, 3])
@pytest.mark.parametrize("kind", ["fsdp1", "fsdp2", "fsdp2_mixture", "accelerate", "last_axis"])
def test_the_same_tensors_and_logits(kind, world, runs, ranks, tmp_path):
    checks.assert_recovers(runs(world) / kind)
    checks.assert_splits(runs(world) / kind, ranks(2), tmp_path / "shards")


WRITERS = ["no_collectives", "file_for_each", "safetensors", "zstd", "async", "hugging_face"]


@pytest.mark.parametrize("world", [2, 3])
@pytest.mark.parametrize("writer", [*WRITERS, "experimental"])
def test_every_way_to_write_one(writer, world, runs, ranks, tmp_path):
    checks.assert_recovers(runs(world) / "writers", writer)
    checks.assert_splits(runs(world) / "writers", ranks(2), tmp_path / "shards", writer)


@pytest.mark.parametrize(
    "writer", ["no_collectives", "safetensors", "hugging_face", "experimental"]
)
def test_any_of_their_files_that_is_missing_or_doubled(writer, runs, tmp_path):
    run = runs(3) / "writers"
    copy = checks.copy_of(run, tmp_path, writer)
    paths = sorted(path for path in copy.iterdir() if path.name != ".metadata")
    for path in paths:
        is_last = path.name.startswith(("shard-00003", "checkpoint_2"))  # nothing counts the ranks
        path.unlink()
        named = "end" if is_last else path.name
        assert named in checks.refusal(copy, run, tmp_path)
        kind = re.sub(r"\d+", "?", path.name, count=1).replace("-?", "-*")
        twin = next(other for other in paths if other != path and other.match(kind))
        shutil.copy(twin, path)
        assert path.name in checks.refusal(copy, run, tmp_path)
        shutil.copy(run / writer / path.name, path)


def test_a_doubled_file_of_the_same_size(runs, tmp_path):
    run = runs(2) / "writers"
    copy = checks.copy_of(run, tmp_path, "async")
    shutil.copy(copy / "__0_0.distcp", copy / "__1_0.distcp")
    assert "__1_0.distcp is another rank's file" in checks.refusal(copy, run, tmp_path)


def test_without_collectives_a_rank_of_another_step_or_none(runs, tmp_path):
    run = runs(3) / "writers"
    copy = checks.copy_of(run, tmp_path, "no_collectives")
    shutil.copy(run / "earlier/no_collectives/__1_0.distcp", copy)
    assert "__1_0.distcp are not from the same step" in checks.refusal(copy, run, tmp_path)
    for name in ("__2.metadata", "__2_0.distcp"):
        (copy / name).unlink()
    assert "__1_0.distcp, and lack part of" in checks.refusal(copy, run, tmp_path)
    shutil.copy(run / "async/.metadata", copy)
    assert "no save writes both" in checks.refusal(copy, run, tmp_path)


def test_merge_writes_what_from_pretrained_loads(runs, tmp_path):
    run = runs(3) / "fsdp2_mixture"
    merged = shardprep.merge(run / "run", tmp_path / "out", config=run / "base", dtype="float32")
    assert torch.equal(logits_of(plain_model(merged)), checks.expected_logits(run))


class InBoxes(dcp.DefaultSavePlanner):
    """Has torch write each tensor as the boxes that `cut(shape)` gives."""

    def __init__(self, cut):
        super().__init__()
        self.cut, self.values = cut, {}

    def create_local_plan(self):
        items = []
        for name, tensor in self.state_dict.items():
            for box in self.cut(tensor.shape):
                index = types.MetadataIndex(name, [side.start for side in box])
                self.values[index] = values = tensor[box].clone()
                chunk = types.ChunkStorageMetadata(index.offset, values.shape)
                kind = types.TensorProperties(tensor.dtype)
                data = planner.TensorWriteData(chunk, kind, tensor.shape)
                items.append(
                    planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data)
                )
        return planner.SavePlan(items, planner_data=self.mappings)

    def resolve_data(self, item):
        return self.values[item.index]


def random_boxes(box, chance, depth=5):
    if not (depth and box):
        return [box]
    side = box[axis := chance.randrange(len(box))]
    middle = chance.randint(side.start, side.stop)
    if middle in (side.start, side.stop):
        return random_boxes(box, chance, depth - 1)
    halves = (slice(side.start, middle), slice(middle, side.stop))
    boxes = ((*box[:axis], half, *box[axis + 1 :]) for half in halves)
    return [small for half in boxes for small in random_boxes(half, chance, depth - 1)]


@pytest.mark.parametrize("seed", range(5))
def test_boxes_along_any_axes(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(cuts, "BLOCK_ELEMENTS", 100)
    chance, shapes = random.Random(seed), [(), (350,), (40, 30), (5, 9, 12), (3, 4, 5, 6), (2, 150)]
    torch.manual_seed(seed)
    state = {f"t{index}.weight": torch.randn(shape) for index, shape in enumerate(shapes)}
    state["turned.weight"] = torch.randn(30, 20).bfloat16().T

    def cut(shape):
        return random_boxes(tuple(slice(0, size) for size in shape), chance)

    dcp.save({"model": state}, checkpoint_id=tmp_path, planner=InBoxes(cut))
    assert_same_tensors(checks.tensors_in(tmp_path), {n: t.float() for n, t in state.items()})
    for tensor in checks.find_saves(checks.Folder(tmp_path)).read().tensors.values():
        later = b"".join(block.tobytes() for block in tensor.blocks(2))
        assert later == tensor.whole().reshape(tensor.rows, -1)[2 * tensor.step :].tobytes()


def edit_metadata(folder, change):
    found = pickle.loads((folder / ".metadata").read_bytes())
    change(found)
    (folder / ".metadata").write_bytes(pickle.dumps(found))


def test_chunks_that_overlap_and_leave_a_gap(tmp_path):
    def same_total(found):
        first, second = found.state_dict_metadata["a.weight"].chunks
        first.sizes, second.sizes = torch.Size([3]), torch.Size([1])

    halves = InBoxes(lambda _: [(slice(0, 2),), (slice(2, 4),)])
    dcp.save({"a.weight": torch.ones(4)}, checkpoint_id=tmp_path, planner=halves)
    edit_metadata(tmp_path, same_total)
    with pytest.raises(shardprep.ShardprepError, match="do not make up the whole"):
        checks.tensors_in(tmp_path)


def test_metadata_is_not_held_as_objects(tmp_path, monkeypatch):
    """Of 512 ranks. Each chunk is a dozen objects in the pickle."""
    found = types.Metadata({}, storage_data={})
    for name in (f"t{index}.weight" for index in range(40)):
        chunks = [types.ChunkStorageMetadata(torch.Size([r]), torch.Size([1])) for r in range(512)]
        layout = types.TensorStorageMetadata(types.TensorProperties(), torch.Size([512]), chunks)
        found.state_dict_metadata[name] = layout
        for rank in range(512):
            place = filesystem._StorageInfo(f"__{rank}_0.distcp", 0, 1000)
            found.storage_data[types.MetadataIndex(name, [rank])] = place
    (tmp_path / ".metadata").write_bytes(pickle.dumps(found))
    monkeypatch.setattr(metadata, "MOST_OBJECTS", 5 * 40 * 512)
    assert len(metadata.read_metadata(LocalFile(tmp_path / ".metadata")).places) == 40


def test_any_missing_or_truncated_file_is_named(runs, tmp_path):
    run = runs(3) / "fsdp2"
    copy = checks.copy_of(run, tmp_path)
    for path in sorted(copy.iterdir()):
        os.truncate(path, path.stat().st_size - 100)
        assert path.name in checks.refusal(copy, run, tmp_path)
        path.unlink()
        assert path.name in checks.refusal(copy, run, tmp_path)
        shutil.copy(run / "run" / path.name, path)
    shutil.copy(runs(2) / "fsdp2/run/.metadata", copy)
    assert "from another save" in checks.refusal(copy, run, tmp_path)


def test_a_file_whose_counters_are_of_another_step(runs, tmp_path):
    run = runs(3) / "fsdp2"
    copy = checks.copy_of(run, tmp_path)
    shutil.copy(run / "earlier/__2_0.distcp", copy)
    message = checks.refusal(copy, run, tmp_path)
    assert "not from the same step" in message and "__2_0.distcp" in message


@pytest.mark.parametrize(
    ("keys", "chosen"), [(["actor"], "actor"), (["ema", "model"], "model"), (["a", "b"], None)]
)
def test_the_models_key(keys, chosen, tmp_path):
    state = {key: {"a.weight": torch.randn(3)} for key in keys}
    dcp.save(state, checkpoint_id=tmp_path)
    if chosen:
        assert_same_tensors(checks.tensors_in(tmp_path), state[chosen])
    else:
        with pytest.raises(shardprep.ShardprepError, match="several models, under a, b"):
            checks.tensors_in(tmp_path)


def test_what_cannot_be_read(runs, tmp_path):
    run = runs(2) / "accelerate"
    assert "no model's weights" in checks.refusal(run / "run/optimizer_0", run, tmp_path)
    copy = checks.copy_of(run, tmp_path, "run/pytorch_model_fsdp_0")

    def compress(found):
        next(iter(found.storage_data.values())).transform_descriptors = ["stream.rot13/1"]

    edit_metadata(copy, compress)
    assert "stream.rot13/1, which shardprep can't undo" in checks.refusal(copy, run, tmp_path)


def test_a_pickle_that_would_run_a_command(runs, tmp_path):
    class Command:
        def __reduce__(self):
            return os.system, (f"touch {tmp_path / 'ran'}",)

    run = runs(2) / "fsdp2"
    copy = checks.copy_of(run, tmp_path)
    edit_metadata(copy, lambda found: setattr(found, "storage_meta", Command()))
    assert_same_tensors(checks.tensors_in(copy), checks.expected_of(run))
    (copy / ".metadata").write_bytes(pickle.dumps(Command()))
    assert ".metadata is damaged" in checks.refusal(copy, run, tmp_path)
    inside = InBoxes(lambda shape: [(slice(0, 3),)])
    inside.resolve_data = lambda item: setattr(t := torch.ones(3), "attached", Command()) or t
    dcp.save({"a.weight": torch.ones(3)}, checkpoint_id=tmp_path / "chunk", planner=inside)
    assert torch.equal(checks.tensors_in(tmp_path / "chunk")["a.weight"], torch.ones(3))
    assert not (tmp_path / "ran").exists()


def test_limits(runs, tmp_path, monkeypatch):
    run = runs(2) / "fsdp2"
    copy = checks.copy_of(run, tmp_path)
    monkeypatch.setattr(metadata, "MOST_CHUNKS", 20)
    assert "count of chunks is over" in checks.refusal(copy, run, tmp_path)
    monkeypatch.setattr(metadata, "MOST_OBJECTS", 60_000)
    (copy / ".metadata").write_bytes(b"\x80\x04)" + b"\x85" * 10**6)
    assert "count of objects is over" in checks.refusal(copy, run, tmp_path)
    os.truncate(copy / ".metadata", metadata.MOST_BYTES + 1)
    assert "its size is over" in checks.refusal(copy, run, tmp_path)
