"""Cards other than Hopper, and GPUs other than the first."""

import io
import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch

import shardprep
from support.graphs import graphs, with_and_without
from support.models import tokens_of
from support.packed_weights import FORMS
from support.processes import run
from support.ranks import rank

pytest.importorskip("triton", reason="Triton is built only for Linux")

from support.compiling import CARDS


def kernels_in_the_source():
    folder = Path(shardprep.__file__).parent / "ops" / "triton"
    text = "".join(path.read_text() for path in folder.glob("*.py"))
    functions = re.findall(r"@triton\.jit.*?\ndef (\w+)", text, re.DOTALL)
    return {name for name in functions if re.search(rf"\b{name}\[", text)}  # which are launched


@cache
def launches(card, *form):
    command = [sys.executable, "-m", "support.compiling", card, *form]
    cases = json.loads(run(command, env={"TRITON_INTERPRET": 0}).stdout)
    without_a_kernel = [case for case, some in cases.items() if not some]
    assert all(re.search("'float'.* 512", case) for case in without_a_kernel)  # cuBLAS has those
    return [launch | {"case": case} for case, some in cases.items() for launch in some]


def too_large(card, *form):
    shared = CARDS[card][1]
    return [x for x in launches(card, *form) if x["shared"] > shared or x["tensor memory"] > 512]


@pytest.mark.slow
@pytest.mark.parametrize("card", CARDS)
def test_every_kernel_compiles_and_fits(card):
    needs_fp8 = {"_round"} if card < 89 else set()
    assert {one["kernel"] for one in launches(card)} == kernels_in_the_source() - needs_fp8
    assert too_large(card) == []


@pytest.mark.skipif(not os.environ.get("SHARDPREP_TEST_ALL"), reason="takes minutes")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("card", CARDS)
def test_every_encoding_fits_in_every_tiling(card, form):
    assert too_large(card, form) == []


@pytest.mark.slow
def test_every_launch_is_on_the_gpu_of_its_tensors():
    assert [one for one in launches(89) if one["gpu"] != 89] == []


def test_a_capture_is_on_the_gpu_that_it_is_given():
    from shardprep.decode.graphs import GraphRunner, _stream

    second, runner = torch.device("cuda", 1), GraphRunner()
    with mock.patch.object(torch, "cuda") as cuda:
        entered = cuda.device.return_value.__enter__
        runner.capture("step", lambda: entered.called, second)
        was_current = runner.replay("step")
    _stream.cache_clear()
    assert was_current and cuda.device.call_args == cuda.Stream.call_args == mock.call(second)
    assert cuda.Stream.return_value in cuda.graph.call_args.args


def from_a_new_thread(folder):
    with graphs() as seen, ThreadPoolExecutor(1) as thread:
        graphed, eager = with_and_without(folder)
        assert thread.submit(tokens_of, graphed).result() == tokens_of(eager) and seen.replay
    return graphed.device.index


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_graphs_from_a_new_thread_on_the_second_gpu(ranks, tiny_shards):
    assert ranks(2).run(from_a_new_thread, tiny_shards("llama", 2)) == [0, 1]


def notes_with_a_turing_card(folder, dtype):
    """Rank 1 has it. No weight is loaded, so nothing touches the card."""
    from shardprep.parallel.ranks import world

    def is_bf16_supported(including_emulation=True):
        return including_emulation or rank() == 0

    joined, notes = world.join()[0], io.StringIO()
    joined.group(2, torch.device("cpu"))
    with (
        mock.patch.object(world, "join", lambda: (joined, torch.device("cuda", rank()))),
        mock.patch.object(torch.cuda, "is_bf16_supported", is_bf16_supported),
        redirect_stderr(notes),
    ):
        shardprep.Shards(folder, dtype=dtype)
    return notes.getvalue()


def test_bfloat16_on_turing_gets_one_note(ranks, tiny_shards):
    first, second = ranks(2).run(notes_with_a_turing_card, tiny_shards("llama", 2), "bfloat16")
    assert 'dtype="float16"' in first and not second
    assert ranks(2).run(notes_with_a_turing_card, tiny_shards("llama", 2), "float32") == ["", ""]
