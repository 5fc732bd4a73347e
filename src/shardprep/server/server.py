"""The server's process: it imports once, forks the ranks, and then speaks HTTP until it ends."""

import asyncio
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import uvicorn

from shardprep.base.errors import ShardprepError
from shardprep.base.messages import say
from shardprep.runtime.ranks import forking
from shardprep.server import placement
from shardprep.server.settings import Settings
from shardprep.storage.local.folder import Folder

_DRAIN_SECONDS = 60
_IDLE_CONNECTION_SECONDS = 75  # longer than clients and load balancers keep theirs


def run(settings: Settings, listener: socket.socket) -> None:
    gpus = forking.usable_gpus()
    count = placement.count_replicas(settings.shards, settings.tp, settings.replicas, gpus)
    if not gpus:
        forking.use_the_cpu()
    os.register_at_fork(after_in_child=listener.close)
    with _launched(settings, count) as launched:
        for number, (world, _) in enumerate(launched):
            say(placement.describe(number, world.pids, gpus))
        # While the ranks load.
        from shardprep.server.api.app import make_app
        from shardprep.server.api.prompts import Prompter
        from shardprep.server.api.replicas import Replica, Replicas

        members = [Replica(number, *both) for number, both in enumerate(launched)]
        replicas = Replicas(members, settings.max_requests or 256 * count)
        prompter = Prompter(Folder(Path(settings.side_files)))
        config = uvicorn.Config(
            make_app(settings.name, replicas, prompter, settings.api_key),
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        asyncio.run(_serve(uvicorn.Server(config), listener, members, settings.name))


@contextmanager
def _launched(
    settings: Settings, count: int
) -> Iterator[list[tuple[forking.ForkedWorld, socket.socket]]]:
    """Each replica's ranks, and the server's end of a connection to its rank 0."""
    # Only now, since DeepSpeed picks its device as it is imported.
    import_module("shardprep.runtime.building")
    import_module("transformers.modeling_utils")
    import_module("transformers.utils.logging").set_verbosity_error()  # warnings may quote prompts
    from shardprep.server.ranks import Assignment, serve_rank

    common = settings.shards, settings.revision, settings.cache_tokens
    assignments, ours, theirs = [], [], list[socket.socket]()
    for _ in range(count):
        uppers, lowers = zip(*(socket.socketpair() for _ in range(settings.tp)), strict=True)
        ranks = [Assignment(*common, lowers[0], list(uppers[1:]))]
        assignments.append(ranks + [Assignment(*common, end, []) for end in lowers[1:]])
        ours.append(uppers[0])
        theirs += [*uppers[1:], *lowers]
    with forking.launch(serve_rank, assignments) as worlds:
        for end in theirs:
            end.close()
        yield list(zip(worlds, ours, strict=True))


async def _serve(
    server: uvicorn.Server, listener: socket.socket, replicas: list[Any], name: str
) -> None:
    host, port = listener.getsockname()[:2]
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    is_announced = False

    def on_change(replica: Any) -> None:
        nonlocal is_announced
        if all(each.failure for each in replicas):
            server.should_exit = True
        elif ready := replica.ready:
            say(
                f"Replica {replica.number} is ready, for a context of {ready.context:,} tokens. "
                f"It runs {ready.method}."
            )
        else:
            say(f"Replica {replica.number} has failed, and the others go on. {replica.failure}")
        settled = all(each.ready or each.failure for each in replicas)
        if settled and not is_announced and not server.should_exit:
            is_announced = True
            say(f"Serving {name} at {address}/v1")

    # uvicorn drains on these, and then raises them again for the handlers that it found.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    watchers = [asyncio.create_task(replica.watch(on_change)) for replica in replicas]
    await server.serve([listener])
    for watcher in watchers:
        watcher.cancel()
    if all(replica.failure for replica in replicas):
        reasons = dict.fromkeys(replica.failure for replica in replicas)
        raise ShardprepError(" ".join(["No replica is left.", *reasons]))
