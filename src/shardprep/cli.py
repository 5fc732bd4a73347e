"""The command line. Commands import what they need, so that `--help` answers at once."""

import io
import json
import os
import resource
import signal
import sys
from contextlib import suppress
from typing import Any

import click

import shardprep
from shardprep.base.errors import ShardprepError, UsageError
from shardprep.commands.options import LOADING, loading_options
from shardprep.commands.serve import serve

_model = click.option(
    "--model",
    required=True,
    metavar="MODEL",
    help="A model, a training checkpoint or shards: a folder, bucket URL or Hub id.",
)
_revision, _config = LOADING["revision"], LOADING["config"]
_dtype = click.option(
    "--dtype",
    type=click.Choice(["float16", "bfloat16", "float32"]),
    help="Cast the weights, or dequantize them. By default they stay as they are.",
)
_quantize = click.option(
    "--quantize", type=click.Choice(["int8", "fp8"]), help="Store linears and experts in 8 bits."
)
_layout = click.option(
    "--layout",
    type=click.Choice(["default", "kernel", "vllm", "sglang"]),
    default="default",
    help="The default loads in DeepSpeed, vLLM and SGLang with shardprep installed. Each other "
    "layout loads without it, in one engine; kernel is for DeepSpeed's fused kernels.",
)
_part_size = click.option(
    "--max-part-size",
    default="5GB",
    show_default=True,
    metavar="SIZE",
    help="The most in one file, unless a single module is larger.",
)
_ranks = click.option(
    "--rank", "ranks", type=int, multiple=True, metavar="N", help="Only this rank. Repeatable."
)
_force = click.option("--force", is_flag=True, help="Replace what shardprep wrote there before.")
_json = click.option("--json", "as_json", is_flag=True, help="Print the result or error as JSON.")
_POSITIVE = click.IntRange(min=1)


def _as_json(document: object) -> str:
    return json.dumps(document, indent=2)


class _Commands(click.Group):
    """Refuses two values for an option that takes one, of which click would keep the last."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        known = command.params if command else []
        options = [option for option in known if isinstance(option, click.Option)]
        single = [
            click.Option(o.opts, multiple=True) for o in options if not o.is_flag | o.multiple
        ]
        lenient = {"resilient_parsing": True, "ignore_unknown_options": True}
        given = click.Command(name, lenient, params=[*single]).make_context(name, [*rest]).params
        for option in single:
            if len(values := dict.fromkeys(given.get(option.name or "") or ())) > 1:
                raise UsageError(
                    f"{option.opts[0]} takes one value, but was given {' and '.join(values)}. "
                    "Keep one of them."
                )
        return name, command, rest


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(shardprep.__version__, prog_name="shardprep")
def commands() -> None:
    """Split a Hugging Face checkpoint once, into per-rank shards for DeepSpeed, vLLM and SGLang.

    MODEL and SHARDS are a folder or a Hub id. A folder may be an s3://, gs:// or az:// URL.
    """


@commands.command()
@_model
@click.option("--tp", type=_POSITIVE, metavar="N", help="Show how each tensor is cut for N ranks.")
@click.option(
    "--nodes",
    type=_POSITIVE,
    metavar="N",
    help="Size tp and stages in vLLM and SGLang for N nodes, each with --gpus GPUs.",
)
@click.option("--gpus", type=_POSITIVE, metavar="N", help="A node's GPUs. Default: the local ones.")
@click.option("--gpu-memory", metavar="SIZE", help="Each GPU's memory, such as 24GB or 80GiB.")
@_dtype
@_quantize
@_revision
@_layout
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@_config
def plan(as_json: bool, **options: Any) -> None:
    """Show which tp fits, without reading any weights."""
    from shardprep.commands.reports import plan_table

    report = shardprep.plan(**options)
    click.echo(_as_json(report) if as_json else plan_table(report))


@commands.command()
@_model
@click.option("--tp", type=_POSITIVE, required=True, metavar="N", help="The number of ranks.")
@click.option("--output", metavar="DIR", help="A folder or URL. Default: ./NAME[-ENGINE]-tpN.")
@_dtype
@_quantize
@_revision
@_part_size
@click.option(
    "--adapter",
    metavar="LORA",
    multiple=True,
    help="Merge this PEFT LoRA: a folder or Hub id. Repeatable, in order.",
)
@click.option("--tokenizer", metavar="MODEL", help="Take the tokenizer from this model.")
@_layout
@click.option(
    "--format",
    type=click.Choice(["safetensors", "pt"]),
    default="safetensors",
    help="pt: for the kernel layout on torch before 2.13.",
)
@click.option(
    "--compress",
    is_flag=True,
    help="Compress the weights with no loss, bfloat16 to about two thirds. Cold loads gain, and "
    "warm ones are slower. --max-part-size is then for all ranks together.",
)
@click.option("--download", is_flag=True, help="Keep Hub weights in the cache; don't stream them.")
@click.option("--push", metavar="REPO", help="Then upload to this Hub repo, private if it is new.")
@click.option("--ray", metavar="ADDRESS", help="Spread the work over this Ray cluster.")
@_force
@_config
@_json
def split(as_json: bool, **options: Any) -> None:
    """Cut a model into shards for each rank.

    Given shards as the model, it cuts them again. If it is interrupted, the same command resumes.
    """
    # Before numpy loads: under our threads, BLAS's own only compete for the cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from shardprep.base.workers import limit_heaps
    from shardprep.commands.reports import split_summary

    limit_heaps(4)  # or the threads of each part would start new ones
    shards = shardprep.split(**options)
    click.echo(_as_json(shardprep.info(shards)) if as_json else split_summary(shards))


@commands.command()
@click.argument("shards")
@_revision
@_json
def info(as_json: bool, **options: Any) -> None:
    """Show what SHARDS hold, and how to load them."""
    from shardprep.commands.info import info_text

    report = shardprep.info(**options)
    click.echo(_as_json(report) if as_json else info_text(report))


@commands.command()
@click.argument("shards")
@click.option("--source", metavar="MODEL", help="Also compare the values with this model's.")
@click.option(
    "--adapter", metavar="LORA", multiple=True, help="With --source: each merged adapter, in order."
)
@_ranks
@_revision
@_config
@_json
def verify(as_json: bool, **options: Any) -> None:
    """Check every file and checksum in SHARDS."""
    shardprep.verify(**options)
    matches = f" and hold the values of {options['source']}" if options["source"] else ""
    text = f"The shards in {options['shards']} are intact{matches}."
    checked = {key: options[key] or None for key in ("shards", "source", "ranks")}
    click.echo(_as_json(checked | {"intact": True}) if as_json else text)


@commands.command(short_help="Turn SHARDS or a training checkpoint into an ordinary one.")
@click.argument("shards")
@click.option("--output", required=True, metavar="DIR", help="The folder or URL to write.")
@_dtype
@_part_size
@_revision
@click.option("--force", is_flag=True, help="Replace shards or an unfinished merge in the folder.")
@_config
@_json
def merge(as_json: bool, **options: Any) -> None:
    """Turn SHARDS or a training checkpoint into an ordinary safetensors checkpoint.

    It reads what ZeRO, FSDP, verl, SkyRL and torchtitan save. If it is interrupted, the same
    command resumes.
    """
    output = str(shardprep.merge(**options))
    text = f"Wrote {output}: an ordinary checkpoint, which from_pretrained loads from a disk."
    click.echo(_as_json({"output": output}) if as_json else text)


@commands.command()
@click.argument("shards")
@click.argument("repo")
@click.option("--public", is_flag=True, help="If the repo is new, make it public.")
@click.option("--branch", metavar="NAME", help="Push to this branch, such as one for each tp.")
@click.option("--force", is_flag=True, help="Replace whatever else the branch holds.")
@_json
def push(as_json: bool, **options: Any) -> None:
    """Verify SHARDS and upload them to REPO on the Hub.

    If it is interrupted, the same command resumes.
    """
    url = shardprep.push(**options)
    click.echo(_as_json({"url": url}) if as_json else url)


@commands.command()
@click.argument("shards")
@click.argument("folder")
@_ranks
@click.option(
    "--no-weights",
    "weights",
    flag_value=False,
    default=True,
    help="Only the small files, such as the config and the tokenizer.",
)
@_revision
@_json
def pull(as_json: bool, **options: Any) -> None:
    """Copy SHARDS to FOLDER on this machine, and check them.

    It resumes, and does nothing if they are already there.
    """
    output = str(shardprep.pull(**options))
    click.echo(_as_json({"output": output}) if as_json else f"The shards in {output} are intact.")


@commands.command(short_help="Load SHARDS or a model, and answer one prompt.")
@click.argument("shards")
@click.option("--prompt", required=True, help="The text to answer or continue.")
@click.option(
    "--max-new-tokens",
    type=_POSITIVE,
    default=128,
    show_default=True,
    metavar="N",
    help="The longest answer.",
)
@click.option("--raw", is_flag=True, help="Skip the chat template.")
@loading_options
def generate(**options: Any) -> None:
    """Start the ranks for SHARDS, or a model that was never split, and print its answer.

    It uses GPUs if there is one for each rank, and otherwise the CPU.
    """
    click.echo(shardprep.generate(**options))


commands.add_command(serve)


def main() -> None:
    # A machine that is being pre-empted sends SIGTERM; treat it as Ctrl-C, and save the journal.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with suppress(ValueError, OSError):  # each thread opens a file for each rank
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        sys.exit(commands(prog_name="shardprep", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        problem, status = error.format_message(), error.exit_code
    except click.Abort:
        problem, status = "Interrupted. Run the same command again to continue.", 130
        click.echo(problem, err=True)
    except ShardprepError as error:
        click.echo(f"Error: {error}", err=True)
        problem, status = str(error), 2 if isinstance(error, UsageError) else 1
    if "--json" in sys.argv:  # also when the other options could not be parsed
        click.echo(_as_json({"error": problem}))
    sys.exit(status)
