"""Which GPU each rank of a launch takes."""

import os
import socket
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardprep.base.errors import ShardprepError


class Seat(NamedTuple):
    local_rank: int
    current: int  # 0, unless the script has chosen another GPU
    gpus: list[str]  # those that the rank sees, under names that differ for each card of the launch


def seat_of(accelerator: Any, local_rank: int) -> Seat:
    named = [getattr(dist.group.WORLD, "bound_device_id", None), torch.get_default_device()]
    current = accelerator.current_device() or next((d.index for d in named if d and d.index), 0)
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname()  # as NCCL tells hosts apart
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")  # which alone tells MIG instances apart
    module, count = torch.get_device_module(accelerator.device_name()), accelerator.device_count()
    cards = [getattr(module.get_device_properties(i), "uuid", i) for i in range(count)]
    return Seat(local_rank, current, [f"{host} {visible} {card}" for card in cards])


def choose_gpus(seats: list[Seat], exclusive: bool) -> list[int]:
    """Each rank's index. A script that has placed any rank is taken to have placed them all."""
    if any(seat.current for seat in seats):
        return [seat.current for seat in seats]
    # A scheduler may show each rank only its own GPU, whatever its local rank.
    chosen = [seat.local_rank % len(seat.gpus) for seat in seats]
    cards = [seat.gpus[index] for seat, index in zip(seats, chosen, strict=True)]
    for rank, seat in enumerate(seats):
        if exclusive and seat.local_rank >= len(seat.gpus) and cards.count(cards[rank]) > 1:
            raise ShardprepError(
                f"Rank {rank} is local rank {seat.local_rank}, but its machine has "
                f"{len(seat.gpus)} GPUs and each rank needs its own. Start fewer ranks, on shards "
                "with a smaller tp."
            )
    return chosen
