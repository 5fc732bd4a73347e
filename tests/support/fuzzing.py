"""Mutation fuzzing of the readers. Only a ShardprepError may come out.

The tests run a fixed number of seeds. For longer:

    PYTHONPATH=tests python -m support.fuzzing READER SECONDS
"""

import io
import itertools
import json
import random
import resource
import sys
import tempfile
import time
from collections import Counter
from contextlib import redirect_stderr
from pathlib import Path

import torch
from safetensors.torch import save

import shardprep
from shardprep.checkpoints.weights_file import read_weights
from shardprep.shards.manifest import seal
from shardprep.storage.local.file import LocalFile
from support.models import save_model
from support.mutations import mutate_bytes, mutate_json, with_pickle_changed
from support.training.fuzzed import TRAINING_READERS
from support.training.runs import training_runs


def _read_everything(path, data):
    path.write_bytes(data)
    for tensor in read_weights(LocalFile(path)).values():
        assert sum(block.nbytes for block in tensor.blocks()) == tensor.nbytes


def _samples():
    base = torch.arange(24.0).view(4, 6)
    return {"a": base, "b": base.T, "c": base[1:, ::2], "d": torch.tensor(1).half(), "e": base[:0]}


def safetensors_reader(folder):
    clean = save({name: t.contiguous().clone() for name, t in _samples().items()}, {"format": "pt"})
    end = 8 + int.from_bytes(clean[:8], "little")

    def attempt(chance):
        header = json.dumps(mutate_json(json.loads(clean[8:end]), chance)).encode()
        rebuilt = len(header).to_bytes(8, "little") + header + clean[end:]
        _read_everything(folder / "file", chance.choice([rebuilt, mutate_bytes(clean, chance)]))

    return attempt


def pickle_reader(folder):
    forms = []
    for zipped, protocol in ((False, 2), (True, 2), (True, 4)):
        torch.save(
            _samples(),
            buffer := io.BytesIO(),
            pickle_protocol=protocol,
            _use_new_zipfile_serialization=zipped,
        )
        forms.append(buffer.getvalue())

    def attempt(chance):
        clean = chance.choice(forms)
        data = mutate_bytes(clean, chance)
        if clean.startswith(b"PK") and chance.random() < 0.6:
            data = with_pickle_changed(clean, lambda pickled: mutate_bytes(pickled, chance))
        _read_everything(folder / "file", data)

    return attempt


def manifest_reader(folder):
    sizes = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "vocab_size": 16}
    source = save_model(folder / "source", "llama_tied", **sizes)
    shards = shardprep.split(source, 2, folder / "shards", quantize="int8", max_part_size="4kB")
    clean = (shards / "shardprep.json").read_bytes()

    def attempt(chance):
        fields = json.loads(clean)
        del fields["checksum"]
        resealed = seal(json.dumps(mutate_json(fields, chance)).encode()[:-1] + b",")
        data = resealed if chance.random() < 0.9 else mutate_bytes(clean, chance)
        (shards / "shardprep.json").write_bytes(data)
        if chance.random() < 0.5:
            shardprep.verify(shards, source=source)
        else:
            shardprep.plan(shards, 1, gpus=1, gpu_memory="1GB")

    return attempt


READERS = {"safetensors": safetensors_reader, "pickle": pickle_reader, "manifest": manifest_reader}


def fuzz(reader, folder, seeds, *runs):
    """Counts how many inputs were accepted and how many refused."""
    outcomes = Counter()
    with redirect_stderr(io.StringIO()):
        attempt = (READERS | TRAINING_READERS)[reader](folder, *runs)
    for seed in seeds:
        try:
            with redirect_stderr(io.StringIO()):
                attempt(random.Random(seed))
            outcomes["accepted"] += 1
        except shardprep.ShardprepError:
            outcomes["refused"] += 1
        except Exception as error:
            raise AssertionError(f"{reader} reader, seed {seed}") from error
    return outcomes


def _for_a_while(seconds):
    """Seeds. At the end it prints the slowest one's time, and how far the peak memory rose."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    deadline, slowest = time.monotonic() + seconds, 0
    for seed in itertools.count():
        if (started := time.monotonic()) > deadline:
            break
        yield seed
        slowest = max(slowest, time.monotonic() - started)
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(f"slowest input: {slowest:.2f} s; peak memory: +{growth / 1000:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        runs = [training_runs(scratch, 2)] if sys.argv[1] in TRAINING_READERS else []
        print(dict(fuzz(sys.argv[1], Path(scratch), _for_a_while(float(sys.argv[2])), *runs)))
