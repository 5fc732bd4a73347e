"""The command line, the example scripts, and the scripts in the docs."""

import inspect
import re
import shutil
import sys

import pytest
import torch
import transformers

import shardprep
from shardprep.cli import commands
from support.models import plain_model, rank_files, read_tensors, save_tokenizer, write_checkpoint
from support.processes import ROOT, cli, deepspeed_launcher, run, torchrun

TEMPLATE = "w9 {{ messages[0].content }} w10"


@pytest.fixture(scope="module")
def source(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("cli") / "model")
    save_tokenizer(folder, TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def shards(source):
    summary = cli("split", "--model", source, "--tp", 2, cwd=source.parent).stdout
    assert "shardprep.Shards('model-tp2')" in summary and "--num_gpus 2" in summary
    return source.parent / "model-tp2"


def continued(source, prompt, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokens = plain_model(source).generate(
        **tokenizer(prompt, return_tensors="pt"), max_new_tokens=count
    )
    return tokenizer.decode(tokens[0], skip_special_tokens=True)


def test_generate_uses_the_chat_template(source, shards):
    result = cli("generate", shards, "--prompt", "w5 w6", "--max-new-tokens", 4)
    assert f"w9 w5 w6 w10 {result.stdout}" == continued(source, "w9 w5 w6 w10", 4) + "\n"
    assert ("runs on the CPU" in result.stderr) == (torch.cuda.device_count() < 2)


@pytest.mark.slow
def test_generate_raw_from_float16_shards(source, tmp_path):
    shards = shardprep.split(source, 1, tmp_path, dtype="float16")
    text = shardprep.generate(shards, "w5 w6", max_new_tokens=2, raw=True)
    assert f"w5 w6 {text}" == continued(source, "w5 w6", 2)


def test_generate_relays_a_ranks_error(tiny_shards):
    assert (
        "--tokenizer" in cli("generate", tiny_shards("llama", 1), "--prompt", "w5", status=1).stderr
    )


def test_the_script_to_copy(source, shards):
    result = run([*deepspeed_launcher(2), ROOT / "examples/serve.py", shards, "w5 w6"])
    assert continued(source, "w5 w6", 32) in result.stdout.splitlines()


@pytest.mark.slow
def test_one_rank_needs_no_launcher(source, tmp_path):
    shards = shardprep.split(source, 1, tmp_path)
    result = run([sys.executable, ROOT / "examples/serve.py", shards, "w5 w6"])
    assert continued(source, "w5 w6", 32) in result.stdout.splitlines()


def test_rank_zero_takes_requests(source, shards):
    result = run([*torchrun(2), ROOT / "examples/serve_requests.py", shards], input="w5 w6\n\nw7\n")
    answers = [line for line in result.stdout.splitlines() if line.startswith("w")]
    assert answers == [continued(source, "w5 w6", 32), continued(source, "w7", 32)]


def execute(script, folder):
    import contextlib

    with contextlib.chdir(folder):
        exec(script, names := {})
    return names["prompt"], names["text"]


PORTS = re.findall(
    r"After:\n\n```sh\n(.*?)```\n\n```python\n(.*?)```",
    (ROOT / "docs/porting.md").read_text(),
    re.DOTALL,
)


@pytest.mark.parametrize(
    ("situation", "name"), list(enumerate(["opt", "gpt_bigcode", "llama", "llama", "mistral"]))
)
def test_the_porting_pages_scripts(situation, name, tiny, ranks, tmp_path):
    """Its own commands and scripts, with a tiny model in place of the Hub id."""
    shell, script = PORTS[situation]
    model, world = (
        re.search(r"--model (\S+)", shell)[1],
        int(re.search(r"--num_gpus (\d)", shell)[1]),
    )
    source = shutil.copytree(tiny(name), tmp_path / model)
    save_tokenizer(source)
    for line in shell.splitlines():
        if line.startswith("shardprep "):
            cli(*line.split()[1:], cwd=tmp_path)
    if "int8" in shell:
        source = shardprep.merge(next(tmp_path.glob("*-tp*")), tmp_path / "rounded")
    for prompt, text in ranks(world).run(execute, script, tmp_path):
        assert text == continued(source, prompt, 20)


@pytest.mark.oldest
def test_only_serving_needs_torch(tiny, tiny_shards, tmp_path):
    source = write_checkpoint(tmp_path / "bin", tiny("opt"), None)
    torch.save(read_tensors(tiny("opt")), source / "pytorch_model.bin")
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "deepspeed", "safetensors"]))
import shardprep.cli
assert "numpy" not in sys.modules
shardprep.plan("bin")
shardprep.verify(shardprep.split("bin", 2, "shards"), source="bin")
shardprep.merge(shardprep.split("shards", 3, "int8", quantize="int8", dtype="float16"), "merged")
for use in (lambda: shardprep.load, lambda: shardprep.generate("shards", "Hello")):
    try:
        use()
    except shardprep.ShardprepError as error:
        print(error)
"""
    assert run([sys.executable, "-c", script], cwd=tmp_path).stdout.count("[deepspeed] extra") == 2
    assert rank_files(tmp_path / "shards") == rank_files(tiny_shards("opt", 2))


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("split --model m", 2, "--tp"),
        ("split --model m --tp 0", 2, "--tp"),
        ("split --model m --tp 2 --max-part-size lots", 2, "not a size"),
        ("split --model m --tp 2 --format pt", 2, "--layout kernel"),
        ("split --model . --tp 2 --revision main", 2, "is local"),
        ("split --model ./absent --tp 2", 1, "does not exist"),
        ("plan --model . --gpus 2 --gpu-memory 24", 2, "24GB"),
        ("verify .", 1, "shardprep split"),
        ("merge . --output out", 1, "has no shardprep.json"),
        ("push ./absent org/name", 1, "not a folder"),
    ],
)
def test_exit_codes(arguments, status, words, tmp_path):
    result = cli(*arguments.split(), status=status, cwd=tmp_path)
    assert words in result.stderr and not result.stdout and not list(tmp_path.iterdir())


def test_every_command_is_a_function_and_is_documented():
    page = (ROOT / "docs/commands.md").read_text()
    for name, command in commands.commands.items():
        if name == "serve":  # which takes its process over, and has a page of its own
            section = (ROOT / "docs/server.md").read_text()
        else:
            section = page.split(f"\n## {name}\n")[1].split("\n## ")[0]
            options = {option.name for option in command.params} - {"as_json"}
            assert options == inspect.signature(getattr(shardprep, name)).parameters.keys()
        flags = {flag for option in command.params for flag in option.opts if flag[0] == "-"}
        assert {flag for flag in flags if flag not in section} == set()
