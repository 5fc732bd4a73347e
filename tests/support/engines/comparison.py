"""Compares what an engine's two loaders build, rank by rank. Runs in the engine's environment.

The engine is imported once, and its ranks are forked from that process.
"""

import json
import multiprocessing
import sys
import tempfile
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch
from safetensors import safe_open

ITSELF = "The engine's own loader fails here: "


def main(join, load, placeholders=()):
    """`join(rank, tp, address, arguments)` starts a rank, and `load(arguments)` builds its model.

    Tensors whose names end in one of `placeholders` may differ in value.
    """
    cases, failed = json.loads(Path(sys.argv[1]).read_text()), False
    for tp in sorted({case["tp"] for case in cases}):
        own = [case for case in cases if case["tp"] == tp]
        failed |= not in_ranks(tp, _check_all, own, join, load, placeholders)
    sys.exit(failed)


def in_ranks(tp, function, *arguments, forked=True):
    """Whether every rank succeeded. One that fails ends the others, which might wait for it."""
    with tempfile.TemporaryDirectory() as scratch:
        ranks = [
            multiprocessing.get_context("fork" if forked else "spawn").Process(
                target=function, args=(rank, tp, f"file://{scratch}/store", *arguments)
            )
            for rank in range(tp)
        ]
        for rank in ranks:
            rank.start()
        while alive := [rank for rank in ranks if rank.is_alive()]:
            wait([rank.sentinel for rank in alive])
            if any(rank.exitcode for rank in ranks):
                for rank in alive:
                    rank.kill()
        return not any(rank.exitcode for rank in ranks)


def _check_all(rank, tp, address, cases, join, load, placeholders):
    join(rank, tp, address, cases[0]["sharded"])
    failed = False
    for case in cases:
        try:
            expected, found = (tensors_of(load(case[key])) for key in ("original", "sharded"))
            problems = [*differences(expected, found, placeholders), *_misfits(case, rank, found)]
        except Exception:
            found, problems = {}, [traceback.format_exc(limit=-1)[:800].strip()]
        failed |= is_wrong(case, f"tp={tp}", len(found), problems)
    torch.distributed.barrier()
    sys.exit(failed and rank == 0)


def is_wrong(case, ranks, count, problems):
    """Called by every rank, with its own problems. The first prints the verdict."""
    by_rank = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(by_rank, problems)
    problems = list(dict.fromkeys(problem for own in by_rank for problem in own))
    if "must_say" in case:  # a control, which shows that the comparison can fail
        is_right = bool(problems) and all(case["must_say"] in p for p in problems)
        verdict = f"says {case['must_say']!r}, as it must"
    elif own := [p for p in problems if p.startswith(ITSELF) and case.get("may_be_left")]:
        is_right, verdict = True, f"left. {' '.join(own[0].split())}"
    else:
        kind = "values" if case.get("how") == "values" else "bits"
        is_right, verdict = not problems, f"the same {kind} in {count} tensors"
    if torch.distributed.get_rank() == 0:
        verdict = verdict if is_right else "\n    ".join(["WRONG", *problems[:6]])
        print(f"  {case['name']}, {ranks}: {verdict}", flush=True)
    return not is_right


def tensors_of(model):
    """Also those outside the state dict, which a default loader may derive from the weights."""
    tensors = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, value in (module._parameters | module._buffers | vars(module)).items():
            if isinstance(value, torch.Tensor):
                tensors[f"{prefix}.{name}".lstrip(".")] = value.data
    return tensors


def differences(expected, found, placeholders=()):
    yield from (f"only one has {name}" for name in sorted(expected.keys() ^ found.keys()))
    for name in sorted(expected.keys() & found.keys()):
        if not name.endswith(placeholders) and _bits(expected[name]) != _bits(found[name]):
            yield f"{name} differs"


def _bits(tensor):
    data = tensor.contiguous().flatten().view(torch.uint8).cpu().numpy().tobytes()
    return tensor.dtype, tensor.shape, data


def _misfits(case, rank, found):
    """The engines only warn of these, and leave the rest of the tensor as it was."""
    for path in Path(case["folder"]).glob(f"model-tp*-rank-{rank}-part-*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                if (shape := file.get_slice(name).get_shape()) != list(found[name].shape):
                    yield f"{name} is stored as {shape}, not {list(found[name].shape)}"
