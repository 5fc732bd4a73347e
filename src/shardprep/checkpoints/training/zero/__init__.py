"""DeepSpeed's ZeRO checkpoints.

Stages 1 and 2 flatten each parameter group into one vector, and give each rank a run of it. Stage 3
gives each rank an equal run of every parameter, and joins those. A rank's runs of the master
weights are in its optimizer states; all names and shapes are in the model states.
"""

from collections.abc import Iterator
from math import prod
from typing import Any

from shardprep.base.errors import ShardprepError
from shardprep.base.json_files import is_count
from shardprep.checkpoints.torch_file import TorchFile
from shardprep.checkpoints.torch_pickle import SavedTensor, is_name
from shardprep.checkpoints.training.format import StepFolder, Trained, TrainingFormat, two_saves
from shardprep.checkpoints.training.zero import files, states, steps
from shardprep.checkpoints.training.zero.partitions import RankVectors, across_ranks
from shardprep.families.names import Aliases
from shardprep.tensors.tensor import Tensor

_bare = Aliases()  # a wrapper's name is in a parameter's name, but not always in the state dict's
_FROZEN_LEFT_OUT = (
    "Check that the config is that of the model that was trained, and that the run did not save "
    "with exclude_frozen_parameters."
)
Named = Iterator[tuple[str, Tensor]]


def _read(folder: StepFolder) -> Trained:
    model_names, optimizer_names = files.rank_files(folder)
    if 0 not in model_names:
        is_stage_3 = (
            model_names or not optimizer_names or _first(folder, optimizer_names).is_stage_3
        )
        raise files.missing(folder, ["zero_pp_rank_0_" * bool(is_stage_3) + files.WHOLE_MODEL])
    model = states.open_states(folder.file(model_names[0]))
    files.check_data_parallel(folder, model.state)
    saved = {n: t for n, t in states.named(model, "module").items() if isinstance(t, SavedTensor)}
    is_stage_3 = model_names[0].startswith("zero_pp_rank_")
    if not is_stage_3 and (not optimizer_names or folder.location.chosen_file == model_names[0]):
        note = f"No master weights are read: the weights are the copy in {model.file.name}."
        copies = {name: model.tensor(name, tensor) for name, tensor in saved.items()}
        return Trained(copies, [model.file], False, [note], _FROZEN_LEFT_OUT)
    if not optimizer_names:
        raise files.missing(folder, ["its zero_pp_rank_N_mp_rank_00_optim_states.pt"])

    names = files.in_rank_order(folder, optimizer_names, _first(folder, optimizer_names).world)
    masters = list(folder.each(lambda name: states.read_masters(folder.file(name)), names))
    steps.check_optimizers_agree(masters)
    ranks, groups = [rank.vectors for rank in masters], states.trained_shapes(model)
    if masters[0].is_stage_3 != is_stage_3 or len(groups) != len(ranks[0].dtypes):
        raise _misfit(model, ranks[0])
    found = {
        _bare(name): (name, model.tensor(name, tensor, checked=False))  # most are only sampled
        for name, tensor in saved.items()
        if tensor.shape != (0,)
    }
    if is_stage_3:
        frozen = _frozen(folder, model, files.in_rank_order(folder, model_names, len(ranks)))
        read = [*_stage_3_frozen(model, frozen), *_stage_3(folder, model, groups, ranks)]
        notes, model_files = steps.compare_counts(model, masters[0]), [r.file for r in frozen]
    else:
        read = list(_stage_2(folder, model, groups, ranks, masters[0].paddings, dict(found)))
        notes, model_files = [], [model.file]
    unchecked = found.keys() - {_bare(name) for name, _ in read}
    found |= {_bare(name): (name, tensor) for name, tensor in read}
    shared_params = states.named(model, "shared_params")
    for name in (found[key][0] for key in unchecked):
        if not (is_name(source := shared_params.get(name)) and _bare(source) in found):
            found[_bare(name)] = name, model.tensor(name, saved[name])
    for name, source in shared_params.items():
        # DeepSpeed goes by addresses, which all empty tensors share.
        if is_name(source) and (shared := found.get(_bare(source))) and shared[1].nbytes:
            found[_bare(name)] = name, shared[1]
    used = model_files + [rank.file for rank in ranks]
    return Trained(dict(found.values()), used, True, notes, _FROZEN_LEFT_OUT)


def _first(folder: StepFolder, names: dict[int, str]) -> states.Masters:
    return states.read_masters(folder.file(names[min(names)]))


def _stage_2(
    folder: StepFolder,
    model: TorchFile,
    groups: list[states.Shapes],
    ranks: list[RankVectors],
    paddings: Any,
    copies: dict[str, tuple[str, Tensor]],
) -> Named:
    largest = max(range(len(groups)), key=lambda index: ranks[0].counts[index], default=0)
    for index, shapes in enumerate(groups):
        offsets, total = {}, 0
        gaps = _gaps(ranks[0], paddings, index, len(shapes))
        for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
            offsets[name], total = total, total + prod(shape) + gap
        # The runs are equal, but the padding at the end (under two elements a rank) may be cut.
        left, each = total, int(ranks[0].counts[index])
        for rank in ranks:
            if not min(each, left) <= (count := int(rank.counts[index])) <= each:
                raise _misfit(model, rank)
            left -= count
        if not -2 * len(ranks) < left <= 0:
            raise _misfit(model, ranks[0])
        if index == largest:
            known = ((name, copies[_bare(name)][1]) for name in shapes if _bare(name) in copies)
            alike = {offsets[name]: copy for name, copy in known if copy.shape == shapes[name]}
            steps.check_copies(folder, model, ranks, index, alike)
        for name, shape in shapes.items():
            yield name, across_ranks(ranks, index, shape, offsets[name])


def _gaps(rank: RankVectors, paddings: Any, group: int, count: int) -> list[int]:
    if paddings is None:
        return [0] * count
    gaps = paddings[group] if isinstance(paddings, list) and group < len(paddings) else None
    if not (isinstance(gaps, list) and len(gaps) == count and all(map(is_count, gaps))):
        raise states.not_deepspeeds(rank.file)
    return gaps


def _stage_3(
    folder: StepFolder, model: TorchFile, groups: list[states.Shapes], ranks: list[RankVectors]
) -> Named:
    for index, shapes in enumerate(groups):
        counts, start = [-(-prod(shape) // len(ranks)) for shape in shapes.values()], 0
        total = sum(counts)
        if odd := next((rank for rank in ranks if int(rank.counts[index]) != total), None):
            raise _misfit(model, odd) if odd.counts[index] else _offloaded(folder)
        for (name, shape), count in zip(shapes.items(), counts, strict=True):
            yield name, across_ranks(ranks, index, shape, window=(start, count))
            start += count


def _frozen(folder: StepFolder, first: TorchFile, names: list[str]) -> list[RankVectors]:
    """Each rank's runs of the frozen parameters, from model states that must be of one step."""
    wanted, last = states.frozen_shapes(first), dict[bytes, Any]()

    def read(name: str) -> RankVectors:
        model = states.open_states(folder.file(name), last)
        ours, theirs = (one.state.get("global_steps") for one in (first, model))
        if is_count(ours) and is_count(theirs) and ours != theirs:
            raise two_saves(first.file.name, model.file.name, f"they say {ours} and {theirs}")
        fragments = states.named(model, "frozen_param_fragments")
        return RankVectors(model, [fragments.get(name) for name in wanted], are_groups=False)

    return list(folder.each(read, names))


def _stage_3_frozen(model: TorchFile, ranks: list[RankVectors]) -> Named:
    for index, (name, shape) in enumerate(states.frozen_shapes(model).items()):
        # One that was added after the model was partitioned is whole on every rank.
        sizes = (-(-prod(shape) // len(ranks)), prod(shape))
        kind = int(ranks[0].counts[index]), ranks[0].dtypes[index]
        for rank in ranks:
            if kind[0] not in sizes or (rank.counts[index], rank.dtypes[index]) != kind:
                raise _misfit(model, rank)
        yield name, across_ranks(ranks, index, shape)


def _misfit(model: TorchFile, rank: RankVectors) -> ShardprepError:
    return two_saves(model.file.name, rank.file.name, "the shapes in one do not fit the other")


def _offloaded(folder: StepFolder) -> ShardprepError:
    return ShardprepError(
        f"The optimizer states in {folder.label} hold no master weights, as when they are "
        "offloaded to NVMe. Load it in the training job, and call the engine's save_16bit_model "
        "with stage3_gather_16bit_weights_on_model_save set."
    )


ZERO = TrainingFormat("DeepSpeed ZeRO checkpoint", files.FILE_NAMES, _read, files.latest)
