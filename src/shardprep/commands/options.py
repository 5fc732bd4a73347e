"""The options that `generate` and `serve` pass on to a load."""

from collections.abc import Callable
from typing import Any

import click

LOADING = {
    "tp": click.option(
        "--tp",
        type=click.IntRange(min=1),
        metavar="N",
        help="The ranks that share one copy of the model. Default: that of the shards, or for a "
        "checkpoint as many as the GPUs allow.",
    ),
    "dtype": click.option(
        "--dtype",
        type=click.Choice(["float16", "bfloat16", "float32"]),
        help="The type to run in. Default: the model's own.",
    ),
    "quantize": click.option(
        "--quantize",
        type=click.Choice(["int8", "fp8"]),
        help="Round linears and experts to 8 bits while loading.",
    ),
    "adapter": click.option(
        "--adapter",
        metavar="LORA",
        multiple=True,
        help="Merge this PEFT LoRA while loading: a folder or Hub id. Repeatable, in order.",
    ),
    "config": click.option(
        "--config",
        metavar="MODEL",
        help="For a training checkpoint: this model's config and tokenizer.",
    ),
    "revision": click.option(
        "--revision", metavar="REV", help="A branch, tag or commit on the Hub."
    ),
    "verify": click.option(
        "--no-verify", "verify", flag_value=False, default=True, help="Skip the checksums."
    ),
}


def loading_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(LOADING.values()):
        command = option(command)
    return command
