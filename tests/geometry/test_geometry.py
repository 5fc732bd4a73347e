"""Any tp up to the number of heads, whatever it divides."""

import random

import numpy as np
import pytest

import shardprep
from shardprep.geometry import cuts
from shardprep.geometry.axes import (
    Even,
    GroupedQkv,
    Heads,
    KeyValue,
    Packed,
    Query,
    cut_of,
    shape_of,
)
from support.models import (
    assert_same_tensors,
    logits_of,
    plain_model,
    rank_files,
    read_tensors,
    relative_error,
    save_model,
    tokens_of,
)
from support.ranks import ROUTES, outputs_of


def test_heads_are_dealt_whole_with_one_group_size_on_a_rank():
    for key_value in range(1, 14):
        for size in range(1, 8):
            heads = Heads(key_value * size, key_value)
            for tp in range(1, heads.query + 1):
                shares = [heads.of_rank(rank, tp) for rank in range(tp)]
                assert [head for query, _ in shares for head in query] == list(range(heads.query))
                for query, groups in shares:
                    local = len(query) // len(groups)
                    assert [h // size for h in query] == [g for g in groups for _ in range(local)]
    assert [len(Heads(9, 3).of_rank(rank, 2)[0]) for rank in range(2)] == [6, 3]
    assert [len(Heads(52, 52).of_rank(rank, 8)[0]) for rank in range(8)] == [7] * 4 + [6] * 4


@pytest.mark.parametrize("seed", range(200))
def test_blockwise_cuts_equal_indexing(seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(cuts, "BLOCK_ELEMENTS", chance.choice([1, 7, 50, 1000]))
    groups = chance.randint(1, 4)
    heads, width = Heads(groups * chance.randint(1, 3), groups), chance.randint(1, 3)
    parts = Query(heads, width), KeyValue(heads, width), Even(chance.randint(1, 70), width)
    axes = [chance.randint(1, 5) for _ in range(chance.randint(0, 3))]
    axes.insert(
        chance.randint(0, len(axes)),
        chance.choice([*parts, Packed(parts), GroupedQkv(heads, width)]),
    )
    tp = chance.randint(1, heads.query)
    shape, cut = shape_of(tuple(axes)), cut_of(tuple(axes), tp)
    pieces, whole = cuts.Pieces(shape, cut, tp), np.arange(1, np.prod(shape) + 1).reshape(shape)
    matrix = whole.reshape(pieces.rows, pieces.width)
    rebuilt = np.zeros_like(matrix)
    for rank, ranges in enumerate(cut.ranges):
        share = whole.take([i for start, stop in ranges for i in range(start, stop)], cut.axis)
        assert share.shape == pieces.shapes[rank]
        for block in range(pieces.blocks):
            rows = slice(block * pieces.step, (block + 1) * pieces.step)
            piece = pieces.take(rank, block, matrix[rows], np.empty_like(matrix)).ravel()
            span = slice(pieces.offset(rank, block), pieces.offset(rank, block + 1))
            assert piece.tolist() == share.ravel()[span].tolist()
            pieces.put(rank, block, piece, rebuilt[rows])
    assert np.array_equal(rebuilt, matrix)


def odd_model(chance):
    name = chance.choice(
        [
            "qwen2",
            "phi3",
            "olmo2",
            "cohere_qk_norm",
            "mixtral",
            "gpt_oss",
            "falcon40",
            "falcon_rw",
            "mpt",
        ]
    )
    groups, size = chance.choice([(1, 5), (2, 3), (3, 3), (5, 1), (7, 2), (1, 71), (13, 4)])
    heads, sizes = groups * size, {"vocab_size": chance.randint(501, 700)}
    if name == "mpt":
        return name, sizes | {"n_heads": heads, "d_model": 6 * heads}
    sizes |= {"num_attention_heads": heads, "hidden_size": 8 * heads}
    if name.startswith("falcon"):
        sizes |= {"ffn_hidden_size": chance.randint(5, 99)}
        return name, sizes | ({"num_kv_heads": groups} if name == "falcon40" else {})
    return name, sizes | {"num_key_value_heads": groups, "intermediate_size": chance.randint(5, 99)}


@pytest.mark.parametrize("seed", range(30))
def test_odd_heads_widths_and_vocabularies(seed, ranks, tmp_path):
    chance = random.Random(seed)
    name, sizes = odd_model(chance)
    source = save_model(tmp_path / "source", name, **sizes)
    largest = sizes.get("n_heads") or sizes["num_attention_heads"]
    first = shardprep.split(source, chance.randint(1, largest), tmp_path / "first")
    assert_same_tensors(
        read_tensors(shardprep.merge(first, tmp_path / "merged")), read_tensors(source)
    )
    tp = chance.choice([2, 3, 4])
    shards = shardprep.split(first, tp, tmp_path / "second")
    assert rank_files(shards) == rank_files(shardprep.split(source, tp, tmp_path / "direct"))
    plain = type(plain_model(source)).from_pretrained(source, experts_implementation="eager")
    for logits, tokens in ranks(tp).run(outputs_of, ROUTES[seed % 2], shards):
        assert relative_error(logits, logits_of(plain)) < 1e-5 and tokens == tokens_of(plain)


def test_more_ranks_than_heads(tiny, tmp_path):
    with pytest.raises(shardprep.ShardprepError, match="The largest tp is 9"):
        shardprep.split(tiny("llama_odd"), 10, tmp_path)
