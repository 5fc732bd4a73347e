"""`shardprep generate` ends in an answer or in one message, and leaves no rank behind."""

import json
import os
import signal
import subprocess
import time

import psutil
import pytest
import torch
import transformers

import shardprep
from support.models import plain_model, save_model, save_tokenizer
from support.processes import SHARDPREP, cli, start
from support.tiny_configs import TINY_CONFIGS

REFUSING = "{{ raise_exception('A system message must come first') }}"


def shards_of(folder, name, tp=1, template=None, settings=None, **changes):
    source = save_model(folder / "source", name, **changes)
    save_tokenizer(source, template)
    if settings:
        (source / "generation_config.json").write_text(json.dumps(settings))
    return shardprep.split(source, tp, folder / "shards")


def answer(shards, prompt, raw=False):
    """What the command's ranks do, without the seconds that starting them takes."""
    from shardprep.engines.deepspeed.generate_rank import _answer

    request = {"prompt": prompt, "raw": raw, "max_new_tokens": 20}
    return _answer(request | {"loading": {"path": shards}})


def expected_answer(folder, length, count):
    tokens = plain_model(folder / "source").generate(
        torch.full((1, length), 5), max_new_tokens=count
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "source")
    return tokenizer.decode(tokens[0, length:], skip_special_tokens=True)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("mpt", "max_seq_len"),
        ("gpt2", "n_positions"),
        ("gptj", "n_positions"),
        ("gpt_bigcode", "n_positions"),
        ("opt", "max_position_embeddings"),
        ("mistral3", "text_config"),
    ],
)
def test_the_context_limits_prompt_and_answer(name, key, ranks, tmp_path):
    limit = 16
    if key == "text_config":
        limit = TINY_CONFIGS[name][key] | {"max_position_embeddings": 16}
    shards = shards_of(tmp_path, name, **{key: limit})
    assert "fill the model's context of 16" in ranks(1).refusal(answer, shards, "w5 " * 16)
    assert ranks(1).run(answer, shards, "w5 " * 12) == [expected_answer(tmp_path, 12, 4)]


@pytest.mark.parametrize(
    ("template", "reason"), [(REFUSING, "must come first"), ("{% if", "chat template failed")]
)
def test_a_chat_template_that_fails(template, reason, ranks, tmp_path):
    shards = shards_of(tmp_path, "llama", template=template)
    message = ranks(1).refusal(answer, shards, "w5")
    assert reason in message and "--raw" in message
    assert ranks(1).run(answer, shards, "w5", raw=True) == [expected_answer(tmp_path, 1, 20)]


def test_a_tokenizer_that_is_not_the_models(ranks, tmp_path):
    shards = shards_of(tmp_path, "llama", vocab_size=100)
    assert "token 300, and the model has only 100" in ranks(1).refusal(answer, shards, "w300")
    (shards / "tokenizer.json").write_text("{}")
    assert "tokenizer.json is damaged" in ranks(1).refusal(answer, shards, "w5")
    (tmp_path / "source/tokenizer.json").write_text("{}")
    shardprep.split(tmp_path / "source", 1, shards, force=True)
    assert "tokenizer does not load" in ranks(1).refusal(answer, shards, "w5")


def test_stored_settings_that_change_what_generate_needs_or_returns(ranks, tmp_path):
    settings = {"return_dict_in_generate": True, "output_scores": True}
    shards = shards_of(tmp_path, "llama", settings=settings)
    assert len(ranks(1).run(answer, shards, "w5")[0].split()) == 20
    (shards / "generation_config.json").write_text('{"repetition_penalty": -1.0}')
    shards = shardprep.split(shards, 1, tmp_path / "edited")
    assert "Check generation_config.json" in ranks(1).refusal(answer, shards, "w5")


def test_a_prompt_that_is_not_utf8(tiny_shards):
    prompt = os.fsdecode("café".encode("latin1"))
    result = cli("generate", tiny_shards("llama", 1), "--prompt", prompt, status=2)
    assert "not UTF-8" in result.stderr


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGHUP])
def test_the_ranks_end_with_the_command(ending, tmp_path):
    shards = shards_of(tmp_path, "bloom", tp=2, settings={"min_new_tokens": 10**6})
    arguments = ["generate", shards, "--prompt", "w5", "--max-new-tokens", 10**6]
    (scratch := tmp_path / "scratch").mkdir()
    command = start(
        [*SHARDPREP, *arguments],
        env={"TMPDIR": scratch},
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # in spite of nohup
    )
    while len(started := psutil.Process(command.pid).children(recursive=True)) < 3:
        assert command.poll() is None
        time.sleep(0.05)
    command.send_signal(ending)
    try:
        command.communicate(timeout=30)  # the ranks hold its stderr open for as long as they live
    except subprocess.TimeoutExpired:
        for process in started:
            process.kill()
        raise
    assert not list(scratch.glob("*/request.json"))
