"""The model card of a pushed repo."""

import re

import yaml

from shardprep.dtypes import NAMES
from shardprep.errors import printable
from shardprep.folder.layout import DEFAULT
from shardprep.folder.manifest import Manifest
from shardprep.sizes import format_size
from shardprep.snippets import launch_line, loading_script
from shardprep.source.repository import HUB_ID, Origin


def model_card(manifest: Manifest, repo: str, branch: str | None) -> str:
    plan, source = manifest.plan, manifest.origin
    metadata: dict[str, object] = {**manifest.licence, "tags": ["deepspeed", "shardprep"]}
    if source.commit and HUB_ID.fullmatch(source.name):
        metadata["base_model"] = source.name
    facts = {
        "Source": _origin(source),
        "Merged adapter": manifest.adapter and _origin(manifest.adapter),
        "Licence": _code(manifest.licence.get("license", "see the source model")),
        "Tensor-parallel size": str(plan.tp),
        "dtype": NAMES[manifest.dtype],
        "Quantization": manifest.quantize,
        "Weights in memory per rank": format_size(max(plan.rank_bytes())),
    }
    script = loading_script(manifest, repo, on_hub=True, revision=branch)
    fence = _longer_than_any_backticks(script, least=3)
    launch = launch_line(manifest)
    if plan.layout is DEFAULT:
        launch += " It needs `shardprep[deepspeed]`. Each rank downloads only its own folder."
    return "\n".join(
        [
            f"---\n{yaml.safe_dump(metadata, width=10**6)}---\n",
            f"# {_code(source.name)} for {plan.tp} DeepSpeed ranks\n",
            "Tensor-parallel shards written by shardprep. `from_pretrained` cannot load them.\n",
            *(f"- {label}: {value}" for label, value in facts.items() if value),
            "\n## Loading\n",
            f"Put this in `script.py`. {launch}\n",
            f"{fence}python\n{script}{fence}\n",
        ]
    )


def _origin(origin: Origin) -> str:
    return _code(origin.name) + (f" at commit `{origin.commit}`" if origin.commit else "")


def _code(text: str) -> str:
    """Inline code, so that no name is read as Markdown or HTML."""
    text = printable(" ".join(text.split()))
    ticks = _longer_than_any_backticks(text, least=1)
    return f"`{text}`" if len(ticks) == 1 else f"{ticks} {text} {ticks}"


def _longer_than_any_backticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
