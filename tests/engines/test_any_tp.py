"""Shards for another tp, and checkpoints that were never split, load as a direct split does."""

import json
import random
import shlex
import shutil
import sys

import peft
import pytest
import torch
from safetensors.torch import load_file

import shardprep
from support.comparing import assert_right, assert_same_shares
from support.models import (
    logits_of,
    plain_model,
    read_tensors,
    relative_error,
    save_model,
    save_tokenizer,
    write_checkpoint,
)
from support.processes import TESTS, cli, run, torchrun
from support.quantized import KINDS, quantize
from support.ranks import ROUTES, load_engine, outputs_of, rank
from support.release_samples import sample_logits
from support.shares import shares_of, stored_shares
from support.tiny_configs import TINY_CONFIGS
from support.training.runs import shared_root, training_runs

both_routes = pytest.mark.parametrize("route", ROUTES)
RELEASED = TESTS / "released"


def assert_loads_as_split(model, tp, folder, source=None, **changes):
    """Every rank's bytes, from the loader in this process, against the files of a direct split."""
    direct = shardprep.split(source or model, tp, folder / f"direct-{tp}", **changes)
    assert shares_of(model, tp, **changes) == stored_shares(direct)


def test_every_pair_of_sizes(tiny, tmp_path):
    chance = random.Random(0)
    names = [n for n in TINY_CONFIGS if TINY_CONFIGS[n].get("num_attention_heads", 0) >= 6]
    names = chance.sample(names, 6)
    for stored, name in enumerate(names, 1):
        shards = shardprep.split(tiny(name), stored, tmp_path / name, max_part_size="200kB")
        for tp in range(1, 7):
            assert_loads_as_split(shards, tp, tmp_path / f"of-{name}", tiny(name))


@pytest.mark.parametrize("tp", [1, 2, 5])
def test_tensors_of_several_blocks(tp, larger, tmp_path):
    direct = stored_shares(shardprep.split(larger[0], tp, tmp_path))
    for model in larger:
        assert shares_of(model, tp) == direct


@pytest.mark.parametrize("kind", KINDS)
def test_each_encoding(kind, tiny, tmp_path):
    chance = random.Random(kind)
    source, _ = quantize(tiny(chance.choice(["llama", "qwen3_moe"])), tmp_path, kind)
    stored, tp = chance.sample(range(1, 7), 2)
    direct = stored_shares(shardprep.split(source, tp, tmp_path / "direct"))
    for model in (source, shardprep.split(source, stored, tmp_path / "shards")):
        assert shares_of(model, tp) == direct


@both_routes
@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["fp8 block", "gptq act-order"])
def test_codes_run_at_another_tp(kind, route, ranks, tiny, tmp_path):
    source, exact = quantize(tiny("qwen3_moe"), tmp_path, kind)
    for model in (source, shardprep.split(source, 4, tmp_path / "shards")):
        for logits, _ in ranks(3).run(outputs_of, route, model, False, tp=3):
            assert relative_error(logits, logits_of(plain_model(exact))) < 1e-5


def released_logits(route, shards, tp):
    return sample_logits(load_engine(route, shards, dtype="float32", tp=tp).module)


@pytest.mark.parametrize("version", ["format-1-families", "format-2"])
def test_released_formats(version, ranks, tmp_path):
    expected, chance = load_file(RELEASED / version / "logits.safetensors"), random.Random(0)
    names = sorted(expected.keys() - {"vllm", "sglang"})
    for name in names:
        assert_loads_as_split(RELEASED / version / name, 1, tmp_path / name)
    for name in chance.sample(names, 5):
        for logits in ranks(2).run(
            released_logits, chance.choice(ROUTES), RELEASED / version / name, 1
        ):
            assert relative_error(logits, expected[name]) < 1e-5
    if version == "format-2":
        assert_loads_as_split(RELEASED / "format-1", 2, tmp_path)


@pytest.fixture
def pickled(tiny, tmp_path):
    folder = write_checkpoint(tmp_path / "bin", tiny("opt"), None)
    torch.save(read_tensors(tiny("opt")), folder / "pytorch_model.bin")
    return folder


@both_routes
@pytest.mark.gpu
@pytest.mark.oldest
def test_a_bin_file_and_its_crcs(route, pickled, ranks, tiny, tmp_path):
    assert_right(ranks(3), tiny("opt"), pickled, route)
    assert_loads_as_split(pickled, 4, tmp_path, dtype="bfloat16")
    data = bytearray((pickled / "pytorch_model.bin").read_bytes())
    data[len(data) // 2] ^= 1
    (pickled / "pytorch_model.bin").write_bytes(data)
    assert "CRC" in ranks(3).refusal(outputs_of, route, pickled)


@pytest.mark.parametrize("kind", ["zero2_bf16", "zero3"])
def test_a_zero_checkpoint(kind, ranks, tmp_path, tmp_path_factory):
    folder = training_runs(shared_root(tmp_path_factory), 3) / kind
    options = {"config": folder / "base", "dtype": "float32"}
    assert_loads_as_split(folder / "run", 3, tmp_path, **options)
    expected = logits_of(plain_model(shardprep.merge(folder / "run", tmp_path / "m", **options)))
    for route in ROUTES:
        for logits, _ in ranks(2).run(outputs_of, route, folder / "run", False, **options):
            assert relative_error(logits, expected) < 1e-5


def save_adapter(base, folder, **options):
    """Returns the logits of peft's own model."""
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
    model = peft.get_peft_model(plain_model(base), settings).eval()
    model.save_pretrained(folder)
    return logits_of(model)


@pytest.mark.parametrize(
    "changes",
    [
        {"quantize": "int8"},
        {"quantize": "fp8", "dtype": "bfloat16"},
        {"adapter": True},
        {"adapter": True, "dtype": "bfloat16"},
        {"adapter": True, "quantize": "int8"},
    ],
)
def test_changes_give_the_values_of_a_split(changes, larger, tmp_path):
    if "adapter" in changes:
        save_adapter(larger[0], tmp_path / "lora", use_dora="dtype" in changes)
        changes = changes | {"adapter": tmp_path / "lora"}
    direct = stored_shares(shardprep.split(larger[0], 2, tmp_path / "direct", **changes))
    for model in larger:
        assert shares_of(model, 2, **changes) == direct


@pytest.mark.parametrize("name", ["gpt2", "gpt_oss", "mixtral"])
def test_quantizing_columns_and_stacks(name, tiny, tiny_shards, tmp_path):
    for model in (tiny(name), tiny_shards(name, 2)):
        assert_loads_as_split(model, 2, tmp_path, tiny(name), quantize="int8")


@both_routes
@pytest.mark.gpu
def test_changes_in_real_ranks(route, ranks, tiny, tiny_shards, tmp_path):
    expected = save_adapter(tiny("llama"), lora := tmp_path / "lora")
    assert relative_error(logits_of(plain_model(tiny("llama"))), expected) > 0.05
    for model in (tiny("llama"), tiny_shards("llama", 2)):
        for logits, _ in ranks(2).run(outputs_of, route, model, False, adapter=lora):
            assert relative_error(logits, expected) < 1e-5
    direct = tiny_shards("llama", 2, quantize="int8")
    assert_same_shares(ranks(2), direct, [tiny("llama"), tiny_shards("llama", 3)], quantize="int8")


def with_the_stored_json(shards, adapter):
    import deepspeed

    opened = shardprep.Shards(shards, adapter=adapter)
    options = opened.options | {"base_dir": str(shards / f"rank-0{rank()}")}
    listed = str(shards / "ds_inference_config.json")
    engine = deepspeed.init_inference(opened.empty_model(), checkpoint=listed, **options)
    return logits_of(engine.module)


def test_deepspeed_cannot_put_the_base_back_over_an_adapter(ranks, tiny, tiny_shards, tmp_path):
    expected = save_adapter(tiny("llama"), tmp_path)
    for logits in ranks(2).run(with_the_stored_json, tiny_shards("llama", 2), tmp_path):
        assert relative_error(logits, expected) < 1e-5


def test_an_adapter_on_codes_names_a_split_that_works(ranks, tiny, tmp_path):
    source, exact = quantize(tiny("llama"), tmp_path, "awq")
    expected = save_adapter(exact, lora := tmp_path / "lora")
    message = ranks(2).refusal(outputs_of, "load", source, adapter=lora)
    cli(*shlex.split(message.split("`")[1])[1:], "--output", tmp_path / "shards")
    for logits, _ in ranks(2).run(outputs_of, "load", source, False, adapter=lora, dtype="float32"):
        assert relative_error(logits, expected) < 1e-5


def facts_of(model, tp):
    shards = shardprep.Shards(model, tp=tp)
    return shards.replica, shards.replicas, shards.tokenizer()("w5 w7")["input_ids"]


def test_replicas_and_the_tokenizer_of_a_checkpoint(ranks, tmp_path):
    save_tokenizer(source := save_model(tmp_path, "llama"))
    config = source / "tokenizer_config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig")
    assert ranks(2).run(facts_of, source, 1) == [(0, 2, [5, 7]), (1, 2, [5, 7])]
    assert ranks(2).run(facts_of, source, None) == [(0, 1, [5, 7])] * 2


def outputs_on_own_host(route, folders, **options):
    return outputs_of(route, folders[rank()], False, **options)[0]


@both_routes
def test_a_host_needs_only_the_folders_that_it_reads(route, ranks, tiny, tiny_shards, tmp_path):
    hosts = [tmp_path / "first", tmp_path / "second"]
    for host, others in zip(hosts, ["rank-0[23]", "rank-0[01]"], strict=True):
        shutil.copytree(tiny_shards("opt", 4), host, ignore=shutil.ignore_patterns(others))
    for logits in ranks(2).run(outputs_on_own_host, route, hosts, tp=2):
        assert relative_error(logits, logits_of(plain_model(tiny("opt")))) < 1e-5
    message = ranks(2).refusal(outputs_on_own_host, route, hosts, tp=2, quantize="int8")
    assert "every rank's files" in message and "--tp 2 --quantize int8" in message
    shutil.rmtree(hosts[1] / "rank-03")
    message = ranks(2).refusal(outputs_on_own_host, route, hosts, tp=2)
    assert message.startswith("Rank 1: ") and "rank-03/part-00000.safetensors is missing" in message


@pytest.mark.parametrize("options", [{}, {"quantize": "int8"}])
@pytest.mark.parametrize("old", [False, True])
def test_a_damaged_piece_stops_every_rank(old, options, ranks, tiny_shards, tmp_path):
    whole = RELEASED / "format-1" if old else tiny_shards("llama", 3)
    part = shutil.copytree(whole, tmp_path / "shards") / "rank-01/part-00000.safetensors"
    data = bytearray(part.read_bytes())
    size = int.from_bytes(data[:8], "little")
    start, _ = next(v for k, v in json.loads(data[8:][:size]).items() if "q_proj" in k)[
        "data_offsets"
    ]
    data[8 + size + start] ^= 1
    part.write_bytes(data)
    message = ranks(2).refusal(outputs_of, "load", tmp_path / "shards", tp=2, **options)
    assert "rank-01/part-00000.safetensors is damaged" in message


def test_sizes_that_do_not_fit(ranks, tiny, tiny_shards, tmp_path):
    launch, shards = ranks(3), tiny_shards("llama", 2)
    assert "Load them with tp=3" in launch.refusal(outputs_of, "load", shards)
    assert "Load with tp=3" in launch.refusal(outputs_of, "load", tiny("llama"), tp=2)
    assert "whole number" in launch.refusal(outputs_of, "load", shards, tp=0)
    narrow = save_model(tmp_path, "llama", num_attention_heads=2, num_key_value_heads=2)
    assert "with tp=1, which makes 3" in launch.refusal(outputs_of, "load", narrow)


def test_ranks_with_different_checkpoints(ranks, tiny):
    folders = [tiny("llama"), tiny("llama", seed=1)]
    assert "different models" in ranks(2).refusal(outputs_on_own_host, "load", folders)


FROM_THE_HUB = """
import sys, torch, shardprep
from support.models import logits_of
from support.ranks import share_the_gpu
share_the_gpu()
logits = [logits_of(shardprep.load(name, tp=2).module) for name in ("org/model", "org/shards")]
torch.save(logits, sys.argv[1])
"""


def test_the_hub(hub, tiny, tiny_shards, tmp_path):
    hub.publish("org/model", tiny("llama"))
    hub.publish("org/shards", tiny_shards("llama", 3))
    (tmp_path / "script.py").write_text(FROM_THE_HUB)
    env = hub.environment(tmp_path / "home", HF_HUB_DISABLE_XET=1)
    run([*torchrun(2), tmp_path / "script.py", tmp_path / "logits.pt"], env=env)
    for logits in torch.load(tmp_path / "logits.pt"):
        assert relative_error(logits, logits_of(plain_model(tiny("llama")))) < 1e-5
    (cached,) = tmp_path.glob("home/hub/models--org--model/snapshots/*/model.safetensors")
    assert cached.read_bytes() == (tiny("llama") / "model.safetensors").read_bytes()
    offline = "import shardprep; shardprep.load('org/model')"
    run([sys.executable, "-c", offline], env=env | {"HF_HUB_OFFLINE": 1})


def test_generate_takes_the_same_options(tmp_path):
    save_tokenizer(source := save_model(tmp_path / "source", "llama"))
    save_adapter(source, tmp_path / "lora")
    model = peft.PeftModel.from_pretrained(plain_model(source), tmp_path / "lora")
    tokens = model.generate(torch.tensor([[5, 7]]), max_new_tokens=5)[0, 2:].tolist()
    options = ["--tp", 2, "--adapter", tmp_path / "lora", "--max-new-tokens", 5]
    result = cli("generate", source, "--prompt", "w5 w7", *options)
    assert result.stdout.split() == [f"w{token}" for token in tokens]
