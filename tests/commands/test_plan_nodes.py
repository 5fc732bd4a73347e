"""`shardprep plan --nodes`."""

import json

import pytest

import shardprep
from shardprep.base.dtypes import WIDTH
from shardprep.commands.reports import plan_table
from shardprep.geometry.reads import plan_reads
from shardprep.launch.engines import ENGINES
from shardprep.shards.parsing import read_manifest
from shardprep.storage.local.folder import Folder
from support.processes import cli
from support.shell import engines_arguments, option, printed_commands

LLAMA_70B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
LAYER = 2 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672)  # bytes, less its two norms
TABLE, NORM = 2 * 128256 * 8192, 2 * 8192


@pytest.fixture
def model(tmp_path):
    def save(**changes):
        (tmp_path / "model").mkdir(exist_ok=True)
        (tmp_path / "model/config.json").write_text(json.dumps(LLAMA_70B | changes))
        return tmp_path / "model"

    return save


def shape(report):
    return tuple(report["recommended"][key] for key in ("nodes", "tp", "stages", "replicas"))


@pytest.mark.parametrize(
    ("nodes", "gpus", "memory", "expected"),
    [
        (2, 8, "80GB", (1, 4, 1, 4)),  # one node is enough
        (2, 4, "32GB", (2, 4, 2, 1)),
        (3, 4, "32GB", (3, 4, 3, 1)),  # no node is left idle where that gains no replica
        (4, 4, "32GB", (2, 4, 2, 2)),
        (1, 3, "80GB", (1, 1, 3, 1)),  # 3 divides no heads
        (4, 1, "56GB", (4, 1, 4, 1)),
    ],
)
def test_recommendations(nodes, gpus, memory, expected, model):
    report = shardprep.plan(model(), nodes=nodes, gpus=gpus, gpu_memory=memory)
    assert shape(report) == expected and report["recommended_tp"] == expected[1]
    assert f"--tp {expected[1]}" in report["commands"]["split"]


def test_each_engines_spare_layers():
    vllm, sglang = ([len(run) for run in engine.stage_layers(62, 4)] for engine in ENGINES)
    assert (vllm, sglang) == ([15, 16, 16, 15], [15, 15, 16, 16])


def test_figures_hold_for_both_engines(model):
    """Of 80 layers, vLLM's stages have 27, 27 and 26, and SGLang's 26, 27 and 27."""
    report = shardprep.plan(model(), nodes=3, gpus=4, gpu_memory="32GB")
    shares, norms = 27 * LAYER + 2 * TABLE, (2 * 27 + 1) * NORM
    assert report["node_read_bytes"] == [shares + 4 * norms] * 3
    best = report["recommended"]
    assert best["rank_bytes"] == shares // 4 + norms
    room = report["gpu_bytes"] - report["headroom_bytes"] - best["rank_bytes"]
    assert best["context_tokens"] == room // (27 * 2 * 2 * 128 * 2)


def test_what_the_engines_hold_in_16_bits(model):
    def planned(**options):
        report = shardprep.plan(folder, 4, nodes=1, gpus=4, gpu_memory="80GB", **options)
        return report["recommended"]["rank_bytes"], report["node_read_bytes"][0]

    folder = model(num_hidden_layers=8)
    held, read = planned()
    assert planned(dtype="float32") == (held, 2 * read)
    assert planned(quantize="int8")[1] < 0.7 * read


def test_what_the_engines_hold_in_8_bits(model):
    def planned(quantize, **changes):
        folder = model(num_hidden_layers=8, **changes)
        report = shardprep.plan(folder, 4, nodes=1, gpus=4, gpu_memory="80GB", quantize=quantize)
        held = {name: one["rank_bytes"] for one in report["deployments"] for name in one["engines"]}
        return held, plan_table(report)

    floats, (packed, text) = planned(None)[0]["vLLM"], planned("int8")
    assert packed["vLLM"] == packed["SGLang"] == pytest.approx(floats - 8 * LAYER / 8, rel=1e-3)
    assert "as floats" not in text

    # A rank's 7,184 inputs of down_proj fit only vLLM's kernel.
    held, text = planned("fp8", intermediate_size=4 * 7184)
    assert held["SGLang"] - held["vLLM"] >= 8 * 7184 * 8192 and " in SGLang" in text

    held, text = planned("fp8", model_type="qwen3_moe", architectures=["Qwen3MoeForCausalLM"])
    assert held["SGLang"] > 1.5 * held["vLLM"] and "SGLang holds the experts of these fp8" in text
    held, text = planned("int8", model_type="olmo", architectures=["OlmoForCausalLM"])
    assert held["vLLM"] > 0.99 * floats and "vLLM holds these int8 shards as floats" in text


SMALL = {"num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 1001, "head_dim": 16}


@pytest.mark.parametrize(
    ("name", "changes", "whole_experts"),
    [
        ("llama", {"intermediate_size": 36}, False),  # shards cut it as 8, 8, 8 and 12
        ("qwen3_moe", {"num_experts": 4, "moe_intermediate_size": 34}, True),
        ("gpt_oss", {"num_local_experts": 4, "intermediate_size": 34}, True),  # in stacks
    ],
)
def test_reads_where_tp_spans_nodes(name, changes, whole_experts, tiny, tmp_path):
    """Against the pieces of real shards that each process's equal share falls in."""
    source = tiny(name, **SMALL | {"hidden_size": 64, "intermediate_size": 32} | changes)
    report = shardprep.plan(source, 4, nodes=2, gpus=2, gpu_memory="80GB")
    assert shape(report) == (2, 4, 1, 1) and report["recommended"]["whole_experts"] == whole_experts
    stored = read_manifest(Folder(shardprep.split(source, 4, tmp_path))).plan

    def wanted(entry, rank):
        box = [((0, size),) for size in entry.shape]
        expert = entry.name.partition(".experts.")[2]
        if whole_experts and expert[:1].isdigit():
            return tuple(box) if int(expert[0]) == rank else None
        if whole_experts and expert:
            box[0] = ((rank, rank + 1),)
        elif entry.cut and (size := entry.shape[entry.cut.axis]) == 1001:
            box[0] = ((256 * rank, min(256 * rank + 256, size)),)
        elif entry.cut:
            parts = 2 if "k_proj" in entry.name or "v_proj" in entry.name else 4
            start = size // parts * (rank * parts // 4)
            box[entry.cut.axis] = ((start, start + size // parts),)
        return tuple(box)

    for node, bound in enumerate(report["node_read_bytes"]):
        pieces = {
            (entry.name, run.rank, run.block + index): size * WIDTH[entry.dtype]
            for entry in stored.entries
            for rank in (2 * node, 2 * node + 1)
            if (box := wanted(entry, rank))
            for run in plan_reads(entry.shape, entry.cut, 4, box, rank, 2**30)
            for index, size in enumerate(run.sizes)
        }
        assert sum(pieces.values()) == bound < sum(stored.rank_bytes())


def test_commands_for_several_nodes(model, tmp_path):
    asked = ["plan", "--model", model(), "--nodes", 2, "--gpus", 4, "--gpu-memory", "32GB"]
    report = shardprep.plan(model(), nodes=2, gpus=4, gpu_memory="32GB")
    assert json.loads(cli(*asked, "--json").stdout) == report
    text = plan_table(report)
    assert "use tp=4 in 2 stages on 2 nodes" in text and "reads at most 72.7 GB" in text
    assert "shardprep.load('model-tp4', tp=8)" in text
    lines, env = printed_commands(text)[1:], {"HEAD": "first", "NODE": 1}
    torchrun, head, worker, sglang = engines_arguments(lines, tmp_path, env)
    assert {option(words, "--nnodes") for words in (torchrun, head, worker, sglang)} == {"2"}
    assert [option(w, "--node-rank") for w in (torchrun, head, worker, sglang)] == list("1011")
    assert worker == [*head[:-1], "1", "--headless"] and option(head, "--master-addr") == "first"
    assert [option(head, name) for name in ("-tp", "-pp", "--max-model-len")] == ["4", "2", "auto"]
    assert option(sglang, "--dist-init-addr").startswith("first:")
    assert option(torchrun, "--nproc-per-node") == "4"


def test_an_engine_without_stages(model):
    granite = model(model_type="granite", architectures=["GraniteForCausalLM"])
    report = shardprep.plan(granite, nodes=2, gpus=4, gpu_memory="32GB")
    assert "-tp 4 -pp 2" in report["commands"]["vllm"]
    assert "--tp-size 8 --nnodes 2" in report["commands"]["sglang"]
    report = shardprep.plan(granite, nodes=3, gpus=1, gpu_memory="80GB")
    assert "sglang" not in report["commands"] and "and so has no room" in plan_table(report)


def test_the_cure_makes_it_fit(model):
    hardware = {"gpus": 2, "gpu_memory": "24GB"}
    report = shardprep.plan(model(), nodes=1, **hardware)
    assert report["cures"] == ["--nodes 4"] and not report["commands"]
    assert "it does not fit. Try --nodes 4." in plan_table(report)
    fits = [bool(shardprep.plan(model(), nodes=n, **hardware)["recommended"]) for n in (3, 4)]
    assert fits == [False, True]
    assert "more memory" in plan_table(shardprep.plan(model(), nodes=1, gpus=1, gpu_memory="2GB"))


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ({}, {"nodes": 0}, "from 1"),
        ({}, {"layout": "vllm"}, "Leave out --layout"),
        ({}, {"tp": 3}, "64 attention heads. They can use 1, 2, 4, 8, 16, 32, 64"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, {}, "no class .* leave out --nodes"),
    ],
)
def test_refusals(changes, options, words, model):
    with pytest.raises(shardprep.ShardprepError, match=words):
        shardprep.plan(model(**changes), **{"nodes": 2, "gpus": 8, "gpu_memory": "80GB"} | options)
