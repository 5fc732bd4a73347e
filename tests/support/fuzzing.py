"""Mutation fuzzing of the three readers. Only a ShardprepError may come out.

The tests run a fixed number of seeds. For longer:

    PYTHONPATH=tests python -m support.fuzzing READER SECONDS
"""

import io
import itertools
import json
import random
import sys
import tempfile
import time
import zipfile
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

ODD_VALUES = [
    *(None, True, -1, 0, 1, 2, 3, 7, 2**31, 2**61, 2**64, 1.5, float("nan")),
    *("", "F32", "I8", "../x", "/etc/x", "a\0b", "\ud800", "x" * 300, "kernel", "int8"),
    *([], {}, [[]], [0], [0, 0], [2**40, 2**40], [0, 2**55], [1] * 40, {"a": {}}),
]


def mutate_bytes(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at, length = chance.randrange(len(data) + 1), chance.choice([1, 1, 2, 4, 8, 40])
        other = chance.randrange(len(data) + 1)
        new = chance.choice([chance.randbytes(length), b"\xff" * length, bytes(length)])
        new = chance.choice([new, new, data[other : other + length]])
        kind = chance.random()
        data[at : at + (len(new) if kind < 0.8 else 0 if kind < 0.9 else 2 * length)] = new
    return bytes(data[: chance.randrange(len(data) + 1)] if chance.random() < 0.03 else data)


def mutate_json(value, chance):
    if not value or not isinstance(value, dict | list) or chance.random() < 0.1:
        nearby = [value + 1, value - 1] * 10 if type(value) is int else []
        return chance.choice(ODD_VALUES + nearby)
    value = value.copy()
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if (kind := chance.random()) < 0.08:
        del value[key]
    elif kind < 0.16 and isinstance(value, dict):
        value[str(chance.choice(ODD_VALUES))] = value.pop(key) if kind < 0.12 else value[key]
    else:
        value[key] = mutate_json(value[key], chance)
    return value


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
        if clean.startswith(b"PK") and chance.random() < 0.6:  # a sound zip of a mutated pickle
            with (
                zipfile.ZipFile(io.BytesIO(clean)) as old,
                zipfile.ZipFile(out := io.BytesIO(), "w") as new,
            ):
                for name in old.namelist():
                    member = old.read(name)
                    new.writestr(
                        name, mutate_bytes(member, chance) if name.endswith(".pkl") else member
                    )
            data = out.getvalue()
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


def fuzz(reader, folder, seeds):
    """Counts how many inputs were accepted and how many refused."""
    outcomes = Counter()
    with redirect_stderr(io.StringIO()):
        attempt = READERS[reader](folder)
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


if __name__ == "__main__":
    deadline = time.monotonic() + float(sys.argv[2])
    with tempfile.TemporaryDirectory() as scratch:
        until_then = itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count())
        print(dict(fuzz(sys.argv[1], Path(scratch), until_then)))
