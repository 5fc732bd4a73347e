"""The checkpoints that training writes, with each rank's part of the weights in its own files."""

import re
from typing import NamedTuple

from shardprep.base.errors import ShardprepError, some_of
from shardprep.checkpoints.training.dcp import DCP
from shardprep.checkpoints.training.format import StepFolder, Trained, TrainingFormat
from shardprep.checkpoints.training.zero import ZERO
from shardprep.storage.location import Location

FORMATS = (ZERO, DCP)

_NO_WEIGHTS = re.compile(r"optim\w*")  # Accelerate's optimizer_0, beside pytorch_model_fsdp_0


class Saves(NamedTuple):
    """Those in one location. It can be read if there is just one."""

    format: TrainingFormat
    folders: list[StepFolder]

    def read(self) -> Trained:
        first, *others = self.folders
        if others:
            raise ShardprepError(
                f"{first.location.label} holds several {self.format.name}s: "
                f"{some_of([folder.path for folder in self.folders])}. Give one of those folders."
            )
        return self.format.read(first)


def find_saves(location: Location) -> Saves | None:
    paths = [name.rpartition("/") for name in location.names() if name.count("/") < 2]
    for format in FORMATS:
        found = {folder for folder, _, name in paths if format.file_names.fullmatch(name)}
        if "" in found:
            found = {""}
        elif named := format.named_folder(location):
            found = {named}
        if folders := sorted(folder for folder in found if not _NO_WEIGHTS.fullmatch(folder)):
            return Saves(format, [StepFolder(location, folder) for folder in folders])
    return None


def is_training_file(name: str) -> bool:
    return name == "latest" or any(format.file_names.fullmatch(name) for format in FORMATS)
