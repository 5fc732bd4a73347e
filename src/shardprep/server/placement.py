"""How many replicas there are, and where."""

import shlex

from shardprep.base.errors import UsageError


def count_replicas(shards: str, tp: int, wanted: int | None, gpus: int) -> int:
    if not gpus:
        return wanted or 1
    if (wanted or 1) * tp <= gpus:
        return wanted or gpus // tp
    wanted, path = wanted or 1, shlex.quote(shards)
    cures = []
    if tp <= gpus:
        cures.append(f"shardprep serve {path} --replicas {gpus // tp}")
    if smaller := gpus // wanted:
        cures.append(
            f"shardprep split --model {path} --tp {smaller} --output shards-tp{smaller} && "
            f"shardprep serve shards-tp{smaller} --replicas {wanted}"
        )
    if tp > gpus:
        cures.append(f"CUDA_VISIBLE_DEVICES= shardprep serve {path}  # on the CPU")
    raise UsageError(
        f"Each rank needs a GPU of its own: {wanted} replica(s) x tp={tp} = {wanted * tp} GPUs, "
        f"and {gpus} are usable. Run one of:\n    " + "\n    ".join(cures)
    )


def describe(replica: int, pids: list[int], gpus: int) -> str:
    tp = len(pids)
    own = ", ".join(str(replica * tp + rank) for rank in range(tp))
    where = f"GPU {own}" if gpus else "the CPU"
    return f"Replica {replica}: tp={tp} on {where} (pid {', '.join(map(str, pids))})"
