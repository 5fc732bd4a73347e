"""By default, no load uses a byte that is not the one which the split wrote."""

import json
import random
import shutil
from collections import Counter

import pytest
import torch.distributed as dist

import shardprep
from support.models import folder_bytes, logits_of, plain_model, relative_error, save_tokenizer
from support.processes import TESTS, cli
from support.quantized import quantize
from support.ranks import ROUTES, load_engine, outputs_of, rank

both_routes = pytest.mark.parametrize("route", ROUTES)
PART = "rank-01/part-00001.safetensors"


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    save_tokenizer(folder := tmp_path_factory.mktemp("words"), "{{ messages[0].content }} w7")
    return folder


@pytest.fixture
def shards(tiny_shards, words, tmp_path):
    whole = tiny_shards("llama", 2, max_part_size="300kB", tokenizer=words)
    return shutil.copytree(whole, tmp_path / "shards")


def flip(path, byte, bit=0):
    data = bytearray(path.read_bytes())
    data[byte] ^= 1 << bit
    path.with_name("new").write_bytes(data)
    path.with_name("new").replace(path)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def after_each_flip(folder, flips):
    """The logits, or None for a refusal."""
    outcomes = []
    for route, name, byte, bit in flips:
        for is_flipped in (True, False):
            if rank() == 0:
                flip(folder / name, byte, bit)
            dist.barrier()
            if is_flipped:
                try:
                    outcomes.append(logits_of(load_engine(route, folder).module))
                except shardprep.ShardprepError:
                    outcomes.append(None)
                dist.barrier()
    return outcomes


@pytest.mark.parametrize(
    ("name", "kind", "compress"),
    [
        ("llama", None, False),
        ("qwen3_moe", None, False),
        ("llama", "gptq act-order", False),
        ("llama", None, True),
    ],
)
def test_one_flipped_bit_anywhere(name, kind, compress, ranks, tiny, words, tmp_path):
    source, exact = quantize(tiny(name), tmp_path, kind) if kind else (tiny(name),) * 2
    options = {"tokenizer": words, "max_part_size": "200kB", "compress": compress}
    shards = shardprep.split(source, 2, tmp_path / "s", **options)
    expected, chance = logits_of(plain_model(exact)), random.Random(f"{name} {kind}")
    assert relative_error(ranks(2).run(outputs_of, "load", shards)[0][0], expected) < 1e-5
    sizes, flips = {name: len(data) for name, data in folder_bytes(shards).items()}, []
    for turn in range(100):
        # Every file gets flips, and so do a part's header and its last bytes, small as they are.
        (file,) = chance.choices(list(sizes), None if turn % 2 else list(sizes.values()))
        size = sizes[file]
        where = chance.choice([range(size), range(size), range(size)[:2000], range(size)[-100:]])
        flips.append((chance.choice(ROUTES), file, chance.choice(where), chance.randrange(8)))
    assert min(Counter(name.startswith("rank-") for _, name, _, _ in flips).values()) > 10
    for outcomes in ranks(2).run(after_each_flip, shards, flips):
        for flipped, logits in zip(flips, outcomes, strict=True):
            assert logits is None or relative_error(logits, expected) < 1e-5, flipped


@pytest.mark.gpu
@pytest.mark.oldest
@both_routes
def test_damage_is_named_and_verify_false_is_the_way_out(route, ranks, shards):
    flip(shards / PART, (shards / PART).stat().st_size // 2)
    message = ranks(2).refusal(outputs_of, route, shards)
    assert PART in message and "checksum" in message
    ranks(2).run(outputs_of, route, shards, verify=False)


@both_routes
@pytest.mark.parametrize("sample", ["format-1-families/mixtral", "format-2/qwen3_next"])
def test_old_formats_are_checked_too(sample, route, ranks, tmp_path):
    shards = shutil.copytree(TESTS / "released" / sample, tmp_path / "shards")
    flip(shards / "rank-00/part-00000.safetensors", -100)
    assert "fails its checksum" in ranks(2).refusal(outputs_of, route, shards)


@pytest.mark.parametrize(
    ("name", "cure"),
    [
        ("chat_template.jinja", "--tokenizer FOLDER"),
        ("generation_config.json", "shardprep split --model SHARDS"),
        ("config.json", "config="),
    ],
)
def test_a_changed_side_file(name, cure, ranks, shards):
    (shards / name).write_text((shards / name).read_text() + " ")
    message = ranks(2).refusal(outputs_of, "checkpoint", shards)
    assert f"{name} is damaged, or was changed" in message and cure in message


def test_a_file_that_would_take_the_place_of_a_checked_one(ranks, shards):
    (shards / "added_tokens.json").write_text('{"w5 w6": 7}')
    assert "added_tokens.json did not come" in ranks(2).refusal(outputs_of, "load", shards)


def test_the_commands_refuse_damage(shards):
    flip(shards / "tokenizer.json", 0)
    assert "tokenizer.json is damaged" in cli("serve", shards, "--port", 0, status=1).stderr
    flip(shards / "tokenizer.json", 0)
    flip(shards / PART, -5000)
    assert PART in cli("generate", shards, "--prompt", "w5", status=1).stderr


def test_a_harmless_edit_is_kept_by_writing_the_shards_again(ranks, shards, tiny, tmp_path):
    source = shutil.copytree(tiny("llama"), tmp_path / "source")
    for folder in (source, shards):
        edit_json(folder / "config.json", rms_norm_eps=0.01)
    again = shardprep.split(shards, 2, tmp_path / "again")
    for folder, options in ((again, {}), (shards, {"verify": False})):
        for logits, _ in ranks(2).run(outputs_of, "load", folder, **options):
            assert relative_error(logits, logits_of(plain_model(source))) < 1e-5


def test_other_head_counts_with_the_same_shapes_are_never_taken(ranks, shards, tmp_path):
    config = json.loads((shards / "config.json").read_text())
    doubled = {key: 2 * config[key] for key in ("num_attention_heads", "num_key_value_heads")}
    doubled["head_dim"] = config["head_dim"] // 2
    assert "how they are read" in ranks(2).refusal(outputs_of, "load", shards, config=doubled)
    edit_json(shards / "config.json", **doubled)
    assert "config.json is damaged, or" in ranks(2).refusal(outputs_of, "load", shards)
    assert "edited in head_dim" in ranks(2).refusal(outputs_of, "load", shards, verify=False)
    for write in (shardprep.merge, lambda shards, new: shardprep.split(shards, 1, new)):
        with pytest.raises(shardprep.ShardprepError, match="how its weights are read"):
            write(shards, tmp_path / "new")
