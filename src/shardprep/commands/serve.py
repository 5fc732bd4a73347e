"""`shardprep serve`. `--help` imports this module, so all else is imported when it runs."""

from typing import TYPE_CHECKING, Any

import click

from shardprep.base.errors import ShardprepError, UsageError, explaining_os_errors, require_extra
from shardprep.commands.options import LOADING, loading_options

if TYPE_CHECKING:
    import socket

    from shardprep.loader.source import SideFiles
    from shardprep.server.referral import Referral

_NEEDED = ("torch", "transformers", "deepspeed", "fastapi", "uvicorn", "prometheus_client", "PIL")
_POSITIVE = click.IntRange(min=1)


def _from_the_environment(command: click.Command) -> click.Command:
    """--max-requests is SHARDPREP_MAX_REQUESTS, and so on."""
    # click would take the variable's value for `verify` itself, and so turn it around.
    command.params = [one for one in command.params if one.name != "verify"]
    command.params.append(
        click.Option(
            ["--no-verify", "verify"],
            is_flag=True,
            callback=lambda _, __, skips: not skips,
            help="Skip the checksums.",
        )
    )
    for parameter in command.params:
        parameter.envvar = f"SHARDPREP_{parameter.opts[0].lstrip('-').replace('-', '_').upper()}"
    return command


class _Port(click.IntRange):
    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        # Kubernetes sets SHARDPREP_PORT to such a URL wherever a service is named shardprep.
        return super().convert(param.default if f"{value}"[:6] == "tcp://" else value, param, ctx)


@_from_the_environment
@click.command()
@click.argument("shards")
@click.option(
    "--replicas",
    type=_POSITIVE,
    metavar="K",
    help="Copies of the model. Default: as many as the GPUs allow, or one on the CPU.",
)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=_Port(0, 65535),
    default=8000,
    show_default=True,
    metavar="PORT",
    help="0 takes any free one.",
)
@click.option("--api-key", metavar="KEY", help="Clients must send this key, except to /health.")
@click.option("--name", metavar="NAME", help="The model's name in requests. Default: SHARDS.")
@click.option(
    "--max-requests",
    type=_POSITIVE,
    metavar="N",
    help="The most that may run or wait; more get 429. Default: 256 for each replica.",
)
@click.option(
    "--cache-tokens",
    type=click.IntRange(min=64),
    metavar="N",
    help="The tokens that each replica's KV cache holds. Default: by the free memory.",
)
@click.option(
    "--max-model-len",
    type=click.IntRange(min=2),
    metavar="N",
    help="The most tokens of a prompt and its answer. Default: the model's context.",
)
@loading_options
@explaining_os_errors()
def serve(shards: str, host: str, port: int, name: str | None, **options: Any) -> None:
    """Serve SHARDS or a model with OpenAI's API, until it is stopped.

    It is for trying a model, evaluating it, and small deployments on one machine. For more, load
    the same shards in vLLM or SGLang.

    Every option can also come from the environment: SHARDPREP_API_KEY, SHARDPREP_MAX_REQUESTS,
    SHARDPREP_SHARDS and so on.
    """
    import multiprocessing
    import os
    from concurrent.futures import ProcessPoolExecutor

    from shardprep.base.messages import say
    from shardprep.loader.read_ahead import ReadAhead, likely_files

    key = options["api_key"]
    if key is None:
        key = os.environ.get("SHARDPREP_API_KEY")  # click takes an empty one for none
    if key is not None and (not key or key != key.strip()):
        raise UsageError(
            "The API key is empty, or has white space at an end. Correct --api-key or "
            "SHARDPREP_API_KEY, or leave both out to serve with no key."
        )
    require_extra("serve", _NEEDED)
    # In a child, for the clients of the Hub and of object stores don't survive the ranks' fork.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        loading = {"path": shards} | {name: options.pop(name) for name in LOADING}
        found = child.submit(_look_at, loading).result()
    with _listen(host, port) as listener:
        if key is None and not listener.getsockname()[0].startswith(("127.", "::1")):
            say(f"Warning: anyone who can reach {host} can use this server. Set --api-key.")
        name = name or shards.rstrip("/")
        read_ahead = ReadAhead()
        read_ahead.start(likely_files(shards, every_rank=True)[0])
        os.register_at_fork(before=read_ahead.stop)  # each rank goes on with its own share
        from shardprep.server.process import ServerOptions, run

        run(ServerOptions(loading, *found, name=name, **options), listener)


def _look_at(loading: dict[str, Any]) -> tuple[int | None, int, "SideFiles", "Referral"]:
    """The tp that it was split for, the largest that it allows, its side files and referral."""
    from shardprep.loader.source import LoadOptions, StoredModel
    from shardprep.server.referral import Referral
    from shardprep.shards.side_files import has_tokenizer, is_processor_file

    same = {name: loading[name] for name in ("path", "adapter", "revision", "verify")}
    options = LoadOptions(base=loading["config"], **same)
    stored = StoredModel(options.open(), options)
    largest, side_files = stored.largest_tp(), stored.side_files()
    with side_files.opened() as folder:
        if not has_tokenizer(folder.names()):
            raise stored.no_tokenizer()
    stored.refuse_added(is_processor_file)
    referral = Referral.of(stored, loading["dtype"], loading["quantize"])
    return stored.manifest.plan.tp if stored.manifest else None, largest, side_files, referral


def _listen(host: str, port: int) -> "socket.socket":
    """Before anything slow, so that a port in use is reported at once."""
    import socket

    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        bound = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise ShardprepError(
            f"Can't listen on {host}, port {port}: {error}. Choose another with --host or --port."
        ) from error
    # asyncio turns Nagle's algorithm off only on sockets that name their protocol.
    return socket.socket(family, kind, protocol, bound.detach())
