"""Splits, reshards and merges that are damaged, interrupted, repaired and resumed in any order."""

import os
import random
import shutil
from collections import Counter

import pytest
import torch

import shardprep
from shardprep.write import part
from support.disk import flip
from support.models import folder_bytes, save_model, save_tokenizer

SEQUENCES = int(os.environ.get("SHARDPREP_TEST_SEQUENCES", 210))
COMMANDS = {
    "split": ("source", lambda source, out, **more: shardprep.split(source, 2, out, **more)),
    "reshard": ("shards", lambda shards, out, **more: shardprep.split(shards, 3, out, **more)),
    "merge": ("shards", shardprep.merge),
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Most of the bytes are in one tensor of three blocks."""
    folder = tmp_path_factory.mktemp("inputs")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 70000}
    source = save_model(folder / "source", "llama_tied", dtype=torch.float16, **sizes)
    save_tokenizer(source)
    shardprep.split(source, 2, folder / "shards")
    return folder


def contents(folder):
    """The manifest names the source's folder, and is proved by `verify`."""
    return {name: data for name, data in folder_bytes(folder).items() if name != "shardprep.json"}


class History:
    def __init__(self, command, folder, clean, disk, chance):
        self.command, self.clean, self.disk, self.chance = command, clean, disk, chance
        self.input, self.output = folder / "input", folder / "output"
        self.flipped = []

    def pick(self, folder):
        """An edit of the settings is no damage, and a checkpoint's other files have no proof."""
        files = [path for path in sorted(folder.rglob("*.*")) if path.stat().st_size]
        if folder == self.input:
            files = [p for p in files if p.name not in ("config.json", "generation_config.json")]
            if self.command == "split":
                return folder / "model.safetensors"
        weights = [5 if path.suffix == ".safetensors" else 1 for path in files]
        return self.chance.choices(files, weights)[0] if files else None

    def damage_input(self):
        self.flipped.append((self.pick(self.input), self.chance.randrange(2**30)))
        flip(*self.flipped[-1])

    def repair_input(self):
        while self.flipped:
            flip(*self.flipped.pop())

    def damage_output(self):
        if path := self.pick(self.output):
            at = self.chance.randrange(path.stat().st_size)
            self.chance.choice([flip, flip, os.truncate, lambda path, _: path.unlink()])(path, at)

    def interrupt(self):
        return self.run(room=self.chance.uniform(0, 5e6))

    def force(self):
        return self.run(force=True)

    def run(self, room=float("inf"), **options):
        command = COMMANDS[self.command][1]
        self.disk.room, self.disk.written = room, 0
        try:
            command(self.input, self.output, **options)
        except shardprep.ShardprepError:
            return "error"
        finally:
            self.disk.room = float("inf")
        expected = self.clean
        if self.flipped and self.command == "split":  # nothing says that this checkpoint is wrong
            expected = contents(command(self.input, fresh := self.output.with_name("fresh")))
            shutil.rmtree(fresh)
        assert contents(self.output) == expected
        if self.command != "merge":
            shardprep.verify(self.output)
        return "right"


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.slow
def test_every_history_ends_in_the_right_bytes_or_an_error(
    command, inputs, disk, tmp_path, monkeypatch
):
    monkeypatch.setattr(part, "FLUSH_EVERY", 2**20)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # no power is cut here
    name, function = COMMANDS[command]
    clean, endings = contents(function(inputs / name, tmp_path / "clean")), Counter()
    for seed in range(SEQUENCES // len(COMMANDS)):
        chance, folder = random.Random(f"{command} {seed}"), tmp_path / str(seed)
        shutil.copytree(inputs / name, folder / "input")
        history = History(command, folder, clean, disk, chance)
        events = [history.damage_input, history.repair_input, history.damage_output, history.force]
        events += [history.damage_input, history.interrupt, history.interrupt, history.run]
        for event in chance.choices(events, k=chance.randint(2, 6)):
            event()
        history.repair_input()
        endings[history.run()] += 1
        shutil.rmtree(folder)
    assert endings["right"] > endings.total() / 3 and endings["error"], endings
