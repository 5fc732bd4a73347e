"""Checks that a folder's files come from one step. DeepSpeed stamps none of the optimizer's."""

import re
from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from shardprep.base.dtypes import FLOATS, NUMPY
from shardprep.base.json_files import is_count
from shardprep.checkpoints.torch_file import TorchFile
from shardprep.checkpoints.training.format import StepFolder, two_saves
from shardprep.checkpoints.training.zero.files import or_the_copy
from shardprep.checkpoints.training.zero.partitions import RankVectors
from shardprep.checkpoints.training.zero.states import Masters
from shardprep.tensors.stored import Stored
from shardprep.tensors.tensor import Tensor

_SAMPLES, _SAMPLE_ELEMENTS = 4, 4096  # for each rank


def check_optimizers_agree(ranks: Sequence[Masters]) -> None:
    first = ranks[0]
    for other in ranks[1:]:
        if (first.world, first.is_stage_3) != (other.world, other.is_stage_3):
            how = "they differ in their ZeRO stage or their count of ranks"
        elif first.vectors.dtypes != other.vectors.dtypes:
            how = "they hold different parameter groups"
        elif first.steps != other.steps:
            how = f"their optimizers took {first.steps or 0:.0f} and {other.steps or 0:.0f} steps"
        elif first.steps is None and first.rate != other.rate:
            how = "their learning rates differ"
        else:
            continue
        raise two_saves(first.vectors.file.name, other.vectors.file.name, how)


def compare_counts(model: TorchFile, masters: Masters) -> list[str]:
    """Warnings. A run that resumed without its optimizer's state has the lower count there."""
    steps, skipped, version = map(model.state.get, ("global_steps", "skipped_steps", "ds_version"))
    # Older versions step the optimizer once to set it up.
    is_recent = isinstance(version, str) and not re.match(r"0\.(\d|1[0-5])\.", version)
    if not (is_recent and is_count(steps) and is_count(skipped) and masters.steps):
        return []
    how = f"the run took {steps} steps, and the optimizer {masters.steps:.0f}"
    if masters.steps > steps:
        raise two_saves(model.file.name, masters.vectors.file.name, how)
    if masters.steps >= steps - skipped:
        return []
    return [
        f"Warning: by {model.file.name}, {how}. Unless it resumed with a fresh optimizer, the "
        "weights are those of the earlier step."
    ]


def check_copies(
    folder: StepFolder,
    model: TorchFile,
    ranks: Sequence[RankVectors],
    group: int,
    copies: Mapping[int, Tensor],
) -> None:
    """Below stage 3, the model states hold the masters rounded. `copies` go by their offsets."""
    usable = {at: t for at, t in copies.items() if isinstance(t, Stored) and t.dtype in FLOATS}
    tensors, starts = list(usable.values()), np.array(list(usable), np.int64)
    stops = starts + np.array([prod(tensor.shape) for tensor in tensors], np.int64)
    edges = np.cumsum([0, *(rank.counts[group] for rank in ranks)])

    def check(index: int) -> None:
        first, last = np.maximum(starts, edges[index]), np.minimum(stops, edges[index + 1])
        for chosen in np.argsort(first - last, kind="stable")[:_SAMPLES]:
            if (count := int(min(last[chosen] - first[chosen], _SAMPLE_ELEMENTS))) <= 0:
                return
            at = (first[chosen] + last[chosen] - count) // 2
            master = ranks[index].vector(group).unchecked().part(int(at - edges[index]), (count,))
            copy = tensors[chosen].part(int(at - starts[chosen]), (count,))
            with np.errstate(all="ignore"):
                rounded = master.whole().astype(np.float32).astype(NUMPY[copy.dtype])
                ours, theirs = rounded.astype(np.float32), copy.whole().astype(np.float32)
                if not np.array_equal(ours, theirs, equal_nan=True):
                    names = model.file.name, ranks[index].file.name
                    raise two_saves(*names, "their weights differ", or_the_copy(folder))

    list(folder.each(check, range(len(ranks))))
