"""Whatever an engine does with lazy tensors, it gets what real ones would give."""

import random
import shutil
import threading
from collections import Counter

import pytest
import torch

import shardprep
from shardprep.engines.published import published_weights
from shardprep.loader.loader import Position
from shardprep.loader.source import LoadOptions, StoredModel
from shardprep.shards.parts import Part
from shardprep.storage.local import page_cache
from support.models import (
    assert_same_tensors,
    read_tensors,
    same_bits,
    save_model,
    write_checkpoint,
)
from support.quantized import quantize
from support.tiny_configs import TINY_CONFIGS

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
DOWN, QUERY = (f"model.layers.0.{name}.weight" for name in ("mlp.down_proj", "self_attn.q_proj"))


def weights_of(folder):
    options = LoadOptions(folder)
    return published_weights(StoredModel(options.open(), options), Position())


def whole_tensors(folder):
    with weights_of(folder).whole() as tensors:
        return dict(tensors)


def assert_like_real(use, folder, source):
    """`use(tensors)` stands for an engine's `load_weights`, and returns its parameters."""
    with weights_of(folder).loading(DEVICE) as lazy:
        found = use(dict(lazy))
    expected = use(read_tensors(source))
    assert len(found) == len(expected) > 0
    assert all(same_bits(a.cpu(), b.cpu()) for a, b in zip(found, expected, strict=True))


def random_view(chance, tensor):
    for _ in range(chance.randrange(4)):
        axis = chance.randrange(tensor.ndim)
        size, kind = tensor.shape[axis], chance.randrange(7)
        if kind < 3:
            start = chance.randrange(size)
            tensor = tensor.narrow(axis, start, chance.randint(1, size - start))
        elif kind == 3:
            tensor = tensor.transpose(0, -1)
        elif kind == 4:
            tensor = tensor[:: chance.randint(1, 3)]
        elif kind == 5 and size % 2 == 0:
            tensor = tensor.unflatten(axis, chance.choice([(2, -1), (-1, 2)]))
        elif tensor.ndim > 1:
            tensor = tensor.select(axis, chance.randrange(size))
    return tensor


def random_copies(tensors):
    chance, targets = random.Random(0), []
    for name in sorted(tensors) * 3:
        view = random_view(chance, tensors[name]) if tensors[name].ndim else tensors[name]
        dtype = view.dtype
        if dtype == torch.float32:
            dtype = chance.choice([dtype, torch.bfloat16])
        shape = [size + 1 for size in view.shape]
        targets.append(torch.zeros(shape, dtype=dtype, device=DEVICE))
        targets[-1][(slice(1, None),) * view.ndim].copy_(view)
    return targets


@pytest.mark.gpu
@pytest.mark.oldest
@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_oss", "qwen3_vl_moe", "fp8 block"])
def test_random_views(name, tiny, tmp_path):
    source = quantize(tiny("qwen3_moe"), tmp_path, name)[0] if " " in name else tiny(name)
    shards = shardprep.split(source, 3, tmp_path / "shards")
    merged = shardprep.merge(shards, tmp_path / "merged")
    if name == "qwen3_vl_moe":  # the engines take its experts only as they were released
        turned = {n: t.mT if ".experts." in n else t for n, t in read_tensors(merged).items()}
        write_checkpoint(merged, merged, turned)
    for folder in (shards, merged):
        assert_like_real(random_copies, folder, merged)
        assert_same_tensors(whole_tensors(folder), read_tensors(merged))


def test_square_experts_that_may_be_transposed_are_refused(tmp_path):
    text = TINY_CONFIGS["qwen3_vl_moe"]["text_config"]
    square = text | {"moe_intermediate_size": text["hidden_size"]}
    source = save_model(tmp_path / "source", "qwen3_vl_moe", text_config=square)
    with pytest.raises(shardprep.ShardprepError, match="down_proj are square"):
        weights_of(shardprep.split(source, 2, tmp_path / "shards"))


def empty_like(tensor):
    return torch.zeros(tensor.shape, device=DEVICE)


def transformed_after_the_copy(tensors):
    parameter = torch.nn.Parameter(empty_like(tensors[DOWN]), requires_grad=False)
    parameter.data.copy_(tensors[DOWN])
    parameter.data.copy_(-torch.exp(parameter.float()))
    return [parameter.data]


def read_outside_the_dispatcher(tensors):
    target = empty_like(tensors[DOWN]).copy_(tensors[DOWN])
    return [torch.tensor(target.tolist()), torch.tensor(tensors[QUERY][1:3].numpy())]


def written_twice(tensors):
    target = empty_like(tensors[DOWN])
    for _ in range(5):
        target.copy_(tensors[DOWN])
        target[3:9, 2:7] = tensors[QUERY][:6, :5]
        target[5:7, 6:40] = tensors[QUERY][8:10, :34]
    target[-1].fill_(0)
    return [target]


def padded(tensors):
    rows, columns = tensors[DOWN].shape
    targets = [torch.ones(rows + 2, columns, device=DEVICE) for _ in range(3)]
    for target, first in zip(targets, (rows + 2, rows, rows - 1), strict=True):
        target[:rows].copy_(tensors[DOWN])
        target[first:].fill_(0)
    return targets


def changed_through_a_view(tensors):
    weight = tensors[DOWN]
    earlier = weight[:4]
    weight.t()[2:5] += 1
    return [empty_like(one).copy_(one) for one in (weight, earlier)]


def transformed_before_the_cut(tensors):
    joined = torch.cat([tensors[QUERY].t().contiguous(), 2 * tensors[QUERY]])[5:50]
    scalar, bits = tensors[DOWN][3, 4], tensors[DOWN].view(torch.uint8)[1:3]
    return [joined, torch.tensor(scalar.item()), bits.clone(), empty_like(joined).copy_(scalar)]


def reshaped_in_place(tensors):
    square, row = tensors[QUERY][:8, :8], tensors[DOWN][2]
    square.t_()
    row.unsqueeze_(0)
    return [empty_like(one).copy_(one) for one in (square, row, tensors[QUERY])]


def assigned(tensors):
    parameter = torch.nn.Parameter(torch.empty(0), requires_grad=False)
    parameter.data = tensors[DOWN][2:]
    return [parameter.data]


def on_threads(tensors):
    targets = {name: empty_like(tensor) for name, tensor in sorted(tensors.items())}

    def load(name):
        targets[name].copy_(tensors[name]).mul_(2)

    threads = [threading.Thread(target=load, args=(name,)) for name in targets]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return list(targets.values())


def kept_for_later(tensors):
    return [tensors[DOWN][1:]]


@pytest.mark.gpu
@pytest.mark.oldest
@pytest.mark.parametrize(
    "use",
    [
        transformed_after_the_copy,
        read_outside_the_dispatcher,
        written_twice,
        padded,
        changed_through_a_view,
        transformed_before_the_cut,
        reshaped_in_place,
        assigned,
        on_threads,
        kept_for_later,
    ],
)
def test_what_engines_do(use, tiny, tiny_shards):
    assert_like_real(use, tiny_shards("llama", 3), tiny("llama"))


def test_the_copies_are_made_when_the_tensors_run_out(tiny, tiny_shards):
    with weights_of(tiny_shards("llama", 2)).loading(DEVICE) as lazy:
        copies = {name: empty_like(one).zero_().copy_(one) for name, one in lazy if name == DOWN}
        with torch._C.DisableTorchFunction():  # as a kernel that takes the address would see it
            seen = copies[DOWN].clone()
    assert same_bits(seen.cpu(), read_tensors(tiny("llama"))[DOWN])


def test_only_the_wanted_pieces_are_read(tiny_shards, monkeypatch):
    read, note = Counter(), Part.note

    def noting(part, entry, block, hashes):
        read[part.rank] += len(hashes)
        note(part, entry, block, hashes)

    monkeypatch.setattr(Part, "note", noting)
    with weights_of(tiny_shards("qwen3_vl_moe", 2)).loading(DEVICE) as lazy:
        stack = next(tensor for name, tensor in lazy if name.endswith("experts.down_proj"))
        half = stack[1, stack.shape[1] // 2 + 8 :]
        empty_like(half).copy_(half)
    assert read == {1: 1}


@pytest.mark.parametrize("is_copied", [True, False])
def test_damage_is_found_however_it_was_read(is_copied, tiny_shards, tmp_path):
    shards = shutil.copytree(tiny_shards("llama", 2), tmp_path / "shards")
    data = bytearray((part := shards / "rank-01/part-00000.safetensors").read_bytes())
    data[-5000] ^= 1
    part.write_bytes(data)
    with (
        pytest.raises(shardprep.ShardprepError, match=r"rank-01.*is damaged"),
        weights_of(shards).loading(DEVICE) as lazy,
    ):
        for _, tensor in lazy:
            empty_like(tensor).copy_(tensor) if is_copied else tensor.sum()
    with pytest.raises(shardprep.ShardprepError, match=r"rank-01.*is damaged"):
        whole_tensors(shards)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(("wanted", "has_gaps"), [("", False), ("mlp.up_proj", True)])
def test_the_kernel_reads_nothing_ahead_between_gaps(
    wanted, has_gaps, compress, larger, tmp_path, monkeypatch
):
    shards = shardprep.split(larger[0], 3, tmp_path, compress=True) if compress else larger[1]
    exact = []
    monkeypatch.setattr(page_cache, "is_cached", lambda *_: False)
    monkeypatch.setattr(page_cache, "read_exactly", exact.append)
    with weights_of(shards).loading(DEVICE) as lazy:
        copies = {name: empty_like(one).copy_(one) for name, one in lazy if wanted in name}
    assert bool(exact) == has_gaps
    expected = read_tensors(larger[0])
    assert all(same_bits(copy.cpu(), expected[name]) for name, copy in copies.items())
