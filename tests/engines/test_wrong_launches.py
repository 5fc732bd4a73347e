"""Damaged shards and mistaken scripts end in one message on every rank, never in logits."""

import json
import os
import shutil
import sys
from contextlib import chdir
from unittest import mock

import pytest
import torch
import transformers

import shardprep
from support.models import (
    logits_of,
    plain_model,
    prompts,
    relative_error,
    save_model,
    tokens_of,
)
from support.processes import ROOT, finish, free_port, run, start, torchrun
from support.ranks import ROUTES, float16_allowed, load_engine, outputs_of

both_routes = pytest.mark.parametrize("route", ROUTES)
PART = "rank-01/part-00001.safetensors"


@pytest.fixture
def shards(tiny_shards, tmp_path):
    return shutil.copytree(tiny_shards("llama", 2, max_part_size="300kB"), tmp_path / "shards")


@pytest.fixture(scope="module")
def other_tune(tmp_path_factory):
    source = save_model(tmp_path_factory.mktemp("tune"), "llama", seed=1)
    return shardprep.split(source, 2, tmp_path_factory.mktemp("other"), max_part_size="300kB")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


DAMAGE = {
    "missing": lambda shards, other: (shards / PART).unlink(),
    "truncated": lambda shards, other: os.truncate(shards / PART, 5000),
    "swapped": lambda shards, other: shutil.copy(
        shards / PART.replace("01/", "00/"), shards / PART
    ),
    "foreign": lambda shards, other: shutil.copy(other / PART, shards / PART),
}


@both_routes
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_part_stops_every_rank(damage, route, ranks, shards, other_tune):
    DAMAGE[damage](shards, other_tune)
    message = ranks(2).refusal(outputs_of, route, shards)
    assert message.startswith("Rank 1: ") and PART in message


def init_with(folder, model_dtype=None, **changes):
    import deepspeed

    shards = shardprep.Shards(folder, dtype=model_dtype)
    options = {"checkpoint": shards.checkpoint, **shards.options, **changes}
    return logits_of(deepspeed.init_inference(shards.empty_model(), **options).module)


@pytest.mark.oldest
def test_deepspeed_pointed_at_other_files(ranks, shards, other_tune):
    launch = ranks(2)
    assert "another rank's" in launch.refusal(init_with, shards, base_dir=str(shards / "rank-00"))
    assert "Rank 0" in launch.refusal(init_with, shards, base_dir=str(other_tune / "rank-00"))
    listed = json.loads((shards / "ds_inference_config.json").read_text())
    listed["checkpoints"].pop()
    assert "never arrived" in launch.refusal(init_with, shards, checkpoint=listed)
    assert "never arrived" in launch.refusal(init_with, shards, checkpoint=None)
    assert "Shards(..., dtype=" in launch.refusal(init_with, shards, dtype=torch.bfloat16)


def use_unloaded(folder, use):
    return use(shardprep.Shards(folder).empty_model())


@pytest.mark.parametrize("use", [logits_of, tokens_of])
def test_an_empty_model_refuses_to_run(use, ranks, shards):
    assert "no weights yet" in ranks(2).refusal(use_unloaded, shards, use)


def misuse(folder, how):
    import deepspeed

    shards = shardprep.Shards(folder)
    with torch.device("meta"):
        plain = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(folder)
        )
    by_hand = {"tensor_parallel": {"tp_size": 2}, "dtype": torch.float32}
    model, options = {
        "plain model": (plain, shards.options),
        "plain model, no options": (plain, by_hand),
        "plain model, rank folder": (plain, by_hand | {"base_dir": shards.options["base_dir"]}),
        "kernels": (shards.empty_model(), shards.options | {"replace_with_kernel_inject": True}),
    }[how]
    with pytest.raises(Exception) as error:
        deepspeed.init_inference(model, checkpoint=shards.checkpoint, **options)
    return f"{error.typename}: {error.value}"


@pytest.mark.parametrize(
    ("how", "error"),
    [
        ("plain model", "Injection policy layer'shard' not valid"),
        ("plain model, no options", "FileNotFoundError"),
        ("plain model, rank folder", "KeyError"),
        ("kernels", "Cannot use both user specified injection policy and kernel injection"),
    ],
)
def test_the_json_misused_fails_as_documented(how, error, ranks, shards):
    assert all(error in text for text in ranks(2).run(misuse, shards, how))
    assert error in (ROOT / "docs/troubleshooting.md").read_text()


def with_leftovers(folder, leftovers):
    import deepspeed

    shards = shardprep.Shards(folder)
    with pytest.raises(Exception) as error:
        deepspeed.init_inference(
            shards.empty_model(), checkpoint=shards.checkpoint, **shards.options, **leftovers
        )
    return str(error.value)


@pytest.mark.parametrize(
    ("leftovers", "error"),
    [
        ({"dtype": torch.float32}, "got multiple values for keyword argument"),
        ({"mp_size": 2}, "Cannot provide deprecated parameter 'mp_size'"),
    ],
)
def test_leftover_arguments_fail_as_documented(leftovers, error, ranks, shards):
    assert all(error in text for text in ranks(2).run(with_leftovers, shards, leftovers))
    assert error in (ROOT / "docs/troubleshooting.md").read_text()


def opens_no_json(source):
    import deepspeed

    model = plain_model(source)
    deepspeed.init_inference(model, checkpoint="/no/such/file.json", dtype=torch.float32)


def test_deepspeed_alone_on_one_rank_never_opens_the_json(ranks, tiny):
    """So nothing in that file can stop it, and the docs must warn of it."""
    ranks(1).run(opens_no_json, tiny("llama"))
    assert "never opens" in (ROOT / "docs/troubleshooting.md").read_text()


def test_from_pretrained_fails_on_shards(shards):
    with pytest.raises(OSError, match=r"model\.safetensors"):
        transformers.AutoModelForCausalLM.from_pretrained(shards)


def test_a_pickle_on_deepspeeds_list_is_never_opened(ranks, shards):
    edit_json(shards / "ds_inference_config.json", checkpoints=["../../anything.pt"])
    assert "ds_inference_config.json is damaged" in ranks(2).refusal(
        outputs_of, "checkpoint", shards
    )


def test_a_config_cannot_choose_a_kernel_from_the_hub(ranks, shards, tiny):
    edit_json(shards / "config.json", attn_implementation="no-such-org/no-such-kernel")
    for logits, _ in ranks(2).run(outputs_of, "load", shards, verify=False):
        assert relative_error(logits, logits_of(plain_model(tiny("llama")))) < 1e-5


@pytest.mark.parametrize(
    "changes",
    [
        {"num_hidden_layers": 3},
        {"intermediate_size": 200},
        {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 2},
    ],
)
def test_an_edited_config_that_no_longer_fits(changes, ranks, tmp_path):
    """Unchecked, in a format that has no record of its config."""
    shards = shutil.copytree(ROOT / "tests/released/format-1", tmp_path / "shards")
    edit_json(shards / "config.json", **changes)
    assert "do not fit the model" in ranks(3).refusal(outputs_of, "load", shards, verify=False)


def test_a_config_with_fewer_layers_than_the_shards(ranks, shards):
    edit_json(shards / "config.json", num_hidden_layers=1)
    message = ranks(2).refusal(outputs_of, "load", shards, verify=False)
    assert "edited in num_hidden_layers" in message


def test_a_newer_format_asks_for_an_upgrade(ranks, shards):
    edit_json(shards / "shardprep.json", format=99)
    assert "Upgrade shardprep" in ranks(2).refusal(outputs_of, "load", shards)


def test_a_cast_that_overflows_while_loading(ranks, tmp_path):
    model = plain_model(save_model(tmp_path / "source", "llama"))
    model.lm_head.weight.data[-1, 0] = 1e5
    model.save_pretrained(tmp_path / "source")
    shards = shardprep.split(tmp_path / "source", 2, tmp_path / "shards")
    assert "lm_head.weight holds a value" in ranks(2).refusal(load_as_float16, shards)


def load_as_float16(folder):
    with float16_allowed():
        shardprep.load(folder, dtype="float16")


@both_routes
def test_world_size_is_not_a_multiple_of_tp(route, ranks, shards):
    message = ranks(3).refusal(outputs_of, route, shards)
    assert "tp=2" in message and "world size is 3" in message
    assert f"shardprep split --model {shards} --tp 3" in message


@pytest.mark.slow
def test_started_with_plain_python(shards):
    result = run([sys.executable, ROOT / "examples/serve.py", shards, "w5"], status=1)
    assert "tp=2, but the world size is 1" in result.stderr
    assert "deepspeed --num_gpus 2 script.py" in result.stderr and "Traceback" not in result.stderr


def from_elsewhere(route, folder):
    with chdir(folder.parent):
        shards = shardprep.Shards(folder.name)
    assert os.path.isfile(shards.checkpoint)
    with chdir(folder.parent):
        return outputs_of(route, folder.name)


@both_routes
def test_a_moved_folder_loads(route, ranks, shards, tiny):
    moved = shards.rename(shards.parent / "déplacé ici")
    for logits, _ in ranks(2).run(from_elsewhere, route, moved):
        assert relative_error(logits, logits_of(plain_model(tiny("llama")))) < 1e-5


def with_own_inputs(route, folder, how):
    model, rank = load_engine(route, folder).module, torch.distributed.get_rank()
    if how == "length":
        model(prompts(model.config)["input_ids"][:, rank:].to(model.device))
    elif how == "options":
        tokens_of(model, max_new_tokens=3 + rank)
    else:
        {"forward": logits_of, "generate": tokens_of}[how](model, seed=rank)


@both_routes
@pytest.mark.parametrize("how", ["forward", "generate", "length", "options"])
def test_different_prompts_within_a_replica(how, route, ranks, shards):
    assert "different inputs" in ranks(2).refusal(with_own_inputs, route, shards, how)


def past_the_vocabulary(folder):
    model = shardprep.load(folder).module
    with pytest.raises(IndexError):
        model(torch.tensor([[509]]))


@pytest.mark.skipif(torch.cuda.is_available(), reason="a failed index ends a CUDA context")
def test_an_unknown_token_fails_as_in_transformers(ranks, shards):
    ranks(2).run(past_the_vocabulary, shards)


def save(folder):
    shardprep.load(folder).module.save_pretrained(folder / "saved")


def test_save_pretrained_names_merge(ranks, shards):
    assert "shardprep merge" in ranks(2).refusal(save, shards)
    assert not (shards / "saved").exists()


def load_with_little_memory(folder, free, device=None):
    from shardprep.engines.deepspeed import building, slots
    from shardprep.loader import memory

    def check_room(*arguments):
        slots.check_room(*arguments[:-1], torch.device(device))

    with (
        mock.patch.object(memory, "free_memory", return_value=free),
        mock.patch.object(building, "check_room", check_room),
    ):
        shardprep.load(folder)


def test_a_share_that_cannot_fit(ranks, shards, tiny):
    quarter = shardprep.plan(tiny("llama"), 4)["options"][0]["rank_bytes"]
    message = ranks(2).refusal(load_with_little_memory, shards, int(1.2 * quarter), "cuda")
    assert "tp=4 would fit" in message
    assert "2 ranks need 2.1 MB" in ranks(2).refusal(
        load_with_little_memory, shards, 1_500_000, "cpu"
    )


NODE_SCRIPT = """
import os, sys, torch, shardprep
from support.ranks import ROUTES, outputs_of, share_the_gpu
share_the_gpu()
torch.save([outputs_of(route, sys.argv[1])[0] for route in ROUTES], sys.argv[1] + "/logits.pt")
shardprep.load(sys.argv[1])
shardprep.load(sys.argv[2])
"""


def test_two_nodes_each_with_only_its_own_ranks(shards, other_tune, tiny, tmp_path):
    (tmp_path / "node.py").write_text(NODE_SCRIPT)
    port, agents, nodes = free_port(), [], [tmp_path / "node0", tmp_path / "node1"]
    for rank, (node, second) in enumerate(zip(nodes, [shards, other_tune], strict=True)):
        shutil.copytree(shards, node, ignore=shutil.ignore_patterns(f"rank-0{1 - rank}"))
        shardprep.verify(node, ranks=[rank])
        launcher = torchrun(1, "--nnodes", 2, "--node-rank", rank, port=port)
        agents.append(start([*launcher, tmp_path / "node.py", node, second]))
    for agent, node in zip(agents, nodes, strict=True):
        assert "The ranks have different splits" in finish(agent, status=1).stderr
        for logits in torch.load(node / "logits.pt"):
            assert relative_error(logits, logits_of(plain_model(tiny("llama")))) < 1e-5
