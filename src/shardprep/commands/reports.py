"""What the commands print."""

import textwrap

from shardprep.base.dtypes import NAMES
from shardprep.base.errors import printable
from shardprep.base.file_names import MANIFEST
from shardprep.base.sizes import format_size
from shardprep.commands.info import usage_of
from shardprep.commands.plan import Report, TensorKind
from shardprep.shards.parsing import read_manifest
from shardprep.storage.addresses import StrPath
from shardprep.storage.opening import open_location

_NOTABLE_SHARE = 0.005  # of the weights


def split_summary(folder: StrPath) -> str:
    manifest = read_manifest(location := open_location(folder, (MANIFEST,)))
    plan, shares = manifest.plan, manifest.plan.without_carried.rank_bytes()
    usage = usage_of(manifest, location)
    precision = _precision(NAMES[manifest.dtype], manifest.encoding_names)
    lines = [
        f"{folder}: tp={plan.tp}, {precision}, {format_size(sum(plan.rank_bytes()))} in all, "
        f"{format_size(max(shares))} on the fullest rank.",
        "",
        usage.launch,
        "",
        textwrap.indent(usage.script, "    "),
        usage.shortcut,
    ]
    return printable("\n".join(lines))


def plan_table(report: Report) -> str:
    gpus, largest = report["gpus"], report["largest_tp"]
    rows = [["tp", "weights per rank", "KV cache per token", "disk"]]
    rows[0] += ["fits", "replicas", "context tokens"] if gpus else []
    for option in report["options"]:
        tp = option["tp"]
        usual = tp <= 8 or largest % tp == 0 or tp in (gpus, report["recommended_tp"])
        if usual or len(report["options"]) == 1:
            sizes = option["rank_bytes"], option["kv_bytes_per_token"], option["disk_bytes"]
            rows.append([str(tp), *map(format_size, sizes)])
            if option["fits"]:
                rows[-1] += ["yes", str(option["replicas"]), f"{option['context_tokens']:,}"]
            elif gpus:
                rows[-1] += ["too few GPUs" if tp > gpus else "no", "", ""]
    lines = [
        f"{report['model']}: {report['model_type']}, {format_size(report['weight_bytes'])} in "
        f"{_precision(report['dtype'], report['encodings'])}. {_sizes(report)}",
        "",
        _table(rows),
        "",
        _verdict(report),
        *report["notes"],
    ]
    if report["tensors"]:
        header = ["tensor", "count", "dtype", "shape", "cut"]
        lines += ["", _table([header, *map(_tensor_row, report["tensors"])], left=(0, 2, 3, 4))]
    costly = [
        f"{row['name']} is copied, which adds {format_size(row['extra_bytes'])}, because "
        f"{row['reason']}."
        for row in report["copied"]
        if row["extra_bytes"] > _NOTABLE_SHARE * report["weight_bytes"]
    ]
    lines += ["", *costly] if costly else []
    return printable("\n".join(lines))


def _precision(dtype: str, encodings: list[str]) -> str:
    return f"{dtype} with {' and '.join(encodings)} weights" if encodings else dtype


def _sizes(report: Report) -> str:
    if isinstance(allowed := report.get("allowed_tp"), list):
        return f"In this layout, tp can be {', '.join(map(str, allowed))}."
    return f"Any tp from 1 to {report['largest_tp']} works."


def _verdict(report: Report) -> str:
    if not (report["gpu_bytes"] and report["headroom_bytes"]):
        return "To see what fits, add --gpus and --gpu-memory."
    hardware = (
        f"On {report['gpus']} x {format_size(report['gpu_bytes'])}, keeping "
        f"{format_size(report['headroom_bytes'])} of each for the CUDA context and activations"
    )
    if report["recommended_tp"]:
        return f"{hardware}: use --tp {report['recommended_tp']}."
    return f"{hardware}: it does not fit. Try {' or '.join(report['cures'])}."


def _tensor_row(kind: TensorKind) -> list[str]:
    cut = "copied"
    if sizes := kind["rank_sizes"]:
        each = f"{sizes[0]} each" if len(set(sizes)) == 1 else ", ".join(map(str, sizes))
        cut = f"axis {kind['axis']}: {each}"
    return [kind["name"], str(kind["count"]), kind["dtype"], str(kind["shape"]), cut]


def _table(rows: list[list[str]], left: tuple[int, ...] = ()) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(f"{c:{'<' if i in left else '>'}{widths[i]}}" for i, c in enumerate(row)).rstrip()
        for row in rows
    )
